"""`capture` on ops whose inputs follow rules: it keeps to the rule, and still finds the fault."""

import pytest
from projects import TRITON, captured_declaration, write

pytestmark = pytest.mark.slow

RULES = (
    TRITON
    + """
@triton.jit
def _last_rows(cache_ptr, table_ptr, lengths_ptr, y_ptr, width, cols, WHOLE: tl.constexpr):
    row = tl.program_id(0)
    last = tl.load(lengths_ptr + row) - 1
    slot = tl.load(table_ptr + row * width + last // 4) * 4 + last % 4
    for first in range(0, cols - 7 * WHOLE, 8):
        at = first + tl.arange(0, 8)
        values = tl.load(cache_ptr + slot * cols + at, at < cols)
        tl.store(y_ptr + row * cols + at, values, at < cols)

def launch_last_rows(cache, table, lengths, whole):
    assert cache.shape[1] == 4 and len(table) == len(lengths)
    y = cache.new_zeros(len(table), cols := cache.shape[2])
    _last_rows[(len(y),)](cache.contiguous(), table, lengths, y, table.shape[1], cols, whole)
    return y

def last_rows(cache, table, lengths):
    return launch_last_rows(cache, table, lengths, False)

def last_rows_with_no_tail(cache, table, lengths):
    return launch_last_rows(cache, table, lengths, True)

def plain_last_rows(cache, table, lengths):
    pages = table.gather(1, (lengths[:, None] - 1) // 4)[:, 0]
    return cache.index_select(0, pages)[torch.arange(len(pages)), (lengths - 1) % 4]

@triton.jit
def _peaks(x_ptr, offsets_ptr, y_ptr, STEP: tl.constexpr):
    first = tl.load(offsets_ptr + tl.program_id(0))
    end = tl.load(offsets_ptr + tl.program_id(0) + 1)
    peak = -float("inf")
    for at in range(first, first + (end - first) // STEP * STEP):
        peak = tl.maximum(peak, tl.load(x_ptr + at))
    tl.store(y_ptr + tl.program_id(0), peak)

def launch_peaks(x, offsets, step):
    _peaks[(len(offsets) - 1,)](x.contiguous(), offsets, y := x.new_empty(len(offsets) - 1), step)
    return y

def peaks(x, offsets):
    return launch_peaks(x, offsets, 1)

def peaks_with_no_tail(x, offsets):
    return launch_peaks(x, offsets, 8)

def plain_peaks(x, offsets):
    return torch.stack([part.max() for part in x.split(offsets.diff().tolist())])

def padded_peaks(x, offsets):
    parts = x.split(offsets.diff().tolist())
    return torch.stack([torch.cat([part, x.new_full([1], -torch.inf)]).max() for part in parts])

@triton.jit
def _copy(x_ptr, y_ptr, n, stride):
    at = tl.program_id(0)
    tl.store(y_ptr + at, tl.load(x_ptr + at * stride, at < n, 0))

def even_part(x):
    _copy[(len(x) // 2 * 2,)](x, y := x.new_empty(len(x) // 2 * 2), len(x), x.stride(0))
    return y

def left_padded(x):
    _copy[(size := triton.cdiv(len(x), 8) * 8,)](x, y := x.new_empty(size), len(x), x.stride(0))
    return y

def row_peaks_with_no_tail(x, lengths):
    starts = torch.arange(len(x), device=x.device) * x.shape[1]
    bounds = torch.stack([starts, starts + lengths], 1).flatten()
    return launch_peaks(x.flatten(), bounds, 8)[::2]

def plain_row_peaks(x, lengths):
    beyond = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
    return x.masked_fill(beyond, -torch.inf).amax(1)

def in_words(x):
    assert len(x) * x.element_size() % 4 == 0
    _copy[(len(x),)](x, y := x.new_empty(len(x)), len(x), x.stride(0))
    return y

def with_backends(x, backend):
    if backend == "torch":
        return x.clone()
    assert x.get_device() == torch._C._cuda_getDevice()
    _copy[(len(x),)](x, y := x.new_empty(len(x)), len(x), x.stride(0))
    return y

def copied(x):
    return x.clone()

def with_option(x, fast):
    _copy[(len(x),)](x, y := x.new_empty(len(x)), len(x), x.stride(0))
    return y

def plain_with_option(x, fast):
    assert not fast
    return x.clone()

def with_pairs(x, angles):
    assert 2 * len(angles) <= len(x)
    _copy[(len(x),)](x, y := x.new_empty(len(x)), len(x), x.stride(0))
    return y

def plain_with_pairs(x, angles):
    return x.clone()

def packed(x, state):
    _copy[(len(x),)](x, y := x.new_empty(len(x)), len(x), x.stride(0))
    return y

def plain_packed(x, state):
    assert len(x) in (96 + 2 * len(state), 96 + 4 * len(state)) and len(state) in (16, 32)
    return x.clone()

if __name__ == "__main__":
    torch.set_default_device("cuda")
    table = torch.tensor([[5, -1, -1, -1, -1], [2, 7, 0, -1, -1], [4, 1, -1, -1, -1]] * 2)
    for function in (last_rows, last_rows_with_no_tail):
        function(torch.randn(9, 4, 32), table, torch.tensor([3, 11, 8, 1, 12, 5]))
    for function in (peaks, peaks_with_no_tail):
        function(torch.randn(64), torch.tensor([0, 8, 16, 32, 40, 56, 64]))
    for function in (even_part, left_padded):
        function(torch.randn(40))
    row_peaks_with_no_tail(torch.randn(6, 32), torch.tensor([8, 32, 16, 24, 8, 16]))
    for backend in ("torch", "triton"):
        with_backends(torch.randn(40), backend)
    for fast in (True, False):
        with_option(torch.randn(40), fast)
    for n in (160, 224):
        packed(torch.randn(n), torch.randn(32))
    with_pairs(torch.randn(64), torch.randn(16))
    in_words(torch.randn(8))
    in_words(torch.randn(10).half())
"""
)


def declaration_of(folder, name, reference, verdict):
    write(folder, {"rules.py": RULES})
    return captured_declaration(folder, "rules", name, reference, verdict)


@pytest.mark.parametrize(
    ("name", "verdict"), [("last_rows", "PASSED"), ("last_rows_with_no_tail", "FAILED")]
)
@pytest.mark.long
def test_a_page_table_stays_as_it_was_seen_and_the_other_sizes_vary(tmp_path, name, verdict):
    text = declaration_of(tmp_path, name, "plain_last_rows", verdict)
    assert "torch.tensor([3, 11, 8, 1, 12, 5])" in text and "# Pinned to one call" in text
    assert '"cols": kg.size(1, 67)' in text


@pytest.mark.long
def test_segments_are_not_empty_if_the_reference_refuses_that(tmp_path):
    text = declaration_of(tmp_path, "peaks", "plain_peaks", "PASSED")
    assert "make.offsets(segments, n - segments) + torch.arange(segments + 1)" in text


@pytest.mark.parametrize("reference", ["plain_peaks", "padded_peaks"])
def test_a_lost_tail_of_a_segment_stays_a_finding(tmp_path, reference):
    assert "Pinned to" not in declaration_of(tmp_path, "peaks_with_no_tail", reference, "FAILED")


@pytest.mark.parametrize("name", ["even_part", "left_padded"])
@pytest.mark.long
def test_a_result_that_is_too_short_or_still_padded_stays_a_finding(tmp_path, name):
    assert "multiple_of" not in declaration_of(tmp_path, name, "copied", "FAILED")


def test_a_lost_tail_of_a_length_stays_a_finding(tmp_path):
    text = declaration_of(tmp_path, "row_peaks_with_no_tail", "plain_row_peaks", "FAILED")
    assert "Pinned to one call" not in text


@pytest.mark.long
def test_a_rule_that_only_one_dtype_has_is_found(tmp_path):
    assert "multiple_of=2" in declaration_of(tmp_path, "in_words", "copied", "PASSED")


@pytest.mark.long
def test_calls_that_ask_for_another_backend_are_left_out(tmp_path):
    text = declaration_of(tmp_path, "with_backends", "copied", "PASSED")
    assert '"backend": "triton"' in text and "1 of the calls, which launched no kernel" in text


@pytest.mark.long
def test_a_value_of_an_option_that_the_reference_refuses_is_left_out(tmp_path):
    text = declaration_of(tmp_path, "with_option", "plain_with_option", "PASSED")
    assert '"fast": [False],  # Narrowed: the reference raises with True' in text


@pytest.mark.long
def test_a_power_of_two_that_suits_only_one_call_is_left_out(tmp_path):
    text = declaration_of(tmp_path, "packed", "plain_packed", "PASSED")
    assert '"n": [160, 224]' in text and '"state_n": [32]' in text


@pytest.mark.long
def test_room_for_pairs_is_not_taken_for_a_multiple(tmp_path):
    text = declaration_of(tmp_path, "with_pairs", "plain_with_pairs", "PASSED")
    assert "2 * angles_n <= n" in text and "%" not in text
