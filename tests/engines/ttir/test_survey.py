import pytest
import torch
import triton
import triton.language as tl
from emulated import survey

from kernelgauge.engines.core.records import Traffic
from kernelgauge.model.errors import KernelFault

SMALL, HUGE = 2**19, 2**19 + 2**10  # rows of 4096: the first just fits int32


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@triton.jit
def _rows(x_ptr, index_ptr, rows, cols, HOW: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, 4096)
    if HOW == "int32":
        tl.store(x_ptr + row * cols + col, 0)
    elif HOW == "int64":
        tl.store(x_ptr + row.to(tl.int64) * cols + col, 0)
    elif HOW == "widened late":
        tl.store(x_ptr + (row * cols).to(tl.int64) + col, 0)
    elif HOW == "narrowed":
        tl.store(x_ptr + (row.to(tl.int64) * cols).to(tl.int32) + col, 0)
    elif HOW == "mask":
        tl.store(x_ptr + row.to(tl.int64) * cols + col, 0, row * cols + col >= 0)
    elif HOW == "hash":
        keep = tl.rand(7, row * cols + col) > 0.5
        tl.store(x_ptr + ((row * 1640531527) & 0xFFFF) + col, 0, keep)
    elif HOW == "counter":
        for at in range(row, rows, tl.num_programs(0)):
            tl.store(x_ptr + at * cols + col, 0)
    elif HOW == "carried":
        offset = row * cols + col
        for _ in range(row, rows, tl.num_programs(0)):
            tl.store(x_ptr + offset, 0)
            offset += cols * tl.num_programs(0)
    elif HOW == "indexed":
        tl.store(x_ptr + tl.load(index_ptr + row) * cols + col, 0)
    elif HOW == "indexed in its row":
        tl.store(x_ptr + row.to(tl.int64) * cols + tl.load(index_ptr + row) * 2, 0)
    elif HOW == "while":
        while row < rows:
            tl.store(x_ptr + row * cols + col, 0)
            row += tl.num_programs(0)


def survey_rows(how, rows, index=None):
    programs = 132 if how in ("counter", "carried", "while") else rows
    index = meta(rows, dtype=torch.int32) if index is None else index
    return survey(_rows, (programs,), meta(rows, 4096), index, rows, 4096, HOW=how)


@pytest.mark.parametrize("how", ["int32", "widened late", "narrowed", "mask", "counter", "carried"])
def test_overflow_is_found_just_past_the_limit(how):
    assert survey_rows(how, SMALL).traffic["x_ptr"].written == SMALL * 4096 * 4
    with pytest.raises(KernelFault, match="overflows int32") as caught:
        survey_rows(how, SMALL + 1)
    assert caught.value.kind == "overflow" and caught.value.source.file == __file__


@pytest.mark.parametrize("how", ["int64", "hash"])
def test_wide_offsets_and_hashes_are_no_overflow(how):
    assert survey_rows(how, HUGE).unchecked == ()


def test_offsets_from_data_are_followed_if_there_is_data():
    assert survey_rows("indexed", SMALL).unchecked == ()
    assert survey_rows("indexed", HUGE, meta(HUGE, dtype=torch.int64)).unchecked == ()
    with pytest.raises(KernelFault, match="multiplies loaded data in int32"):
        survey_rows("indexed", HUGE)
    (reason,) = survey_rows("indexed in its row", HUGE).unchecked
    assert "int32 product of data" in reason
    with pytest.raises(KernelFault, match="overflows int32"):
        survey_rows("indexed", HUGE, torch.arange(HUGE, dtype=torch.int32))


def test_a_while_loop_is_followed_to_its_end_or_reported():
    assert survey_rows("while", 1000).traffic["x_ptr"].written == 1000 * 4096 * 4
    result = survey_rows("while", HUGE)
    assert not result.exact and "too long to follow" in result.unchecked[0]


@triton.jit
def _steered_by_a_maximum(x_ptr, rows, WIDE: tl.constexpr):
    col, peak = tl.arange(0, 4096), 0.0
    for row in range(rows):
        start = tl.cast(row, tl.int64 if WIDE else tl.int32) * 4096
        peak = tl.maximum(peak, tl.max(tl.load(x_ptr + start + col)))
    if peak > 1:
        tl.store(x_ptr + col, 0)


def test_a_running_maximum_that_steers_a_branch_does_not_hide_a_loops_last_trips():
    assert survey(_steered_by_a_maximum, (1,), meta(HUGE, 4096), HUGE, WIDE=True).unchecked == ()
    with pytest.raises(KernelFault, match="overflows int32"):
        survey(_steered_by_a_maximum, (1,), meta(HUGE, 4096), HUGE, WIDE=False)


def test_bounds_and_grid_limits_hold_at_full_size():
    with pytest.raises(KernelFault, match="past its end"):
        survey(_rows, (HUGE + 1,), meta(HUGE, 4096), meta(2), HUGE, 4096, HOW="int64")
    with pytest.raises(KernelFault, match="along y"):
        survey(_rows, (2, 70_000), meta(2, 4096), meta(2), 2, 4096, HOW="int64")


@triton.jit
def _two_passes(x_ptr, weight_ptr, out_ptr, cols):
    start, total = tl.program_id(0).to(tl.int64) * cols, 0.0
    for first in range(0, cols, 1024):
        col = first + tl.arange(0, 1024)
        total += tl.sum(tl.load(x_ptr + start + col, col < cols, 0))
    for first in range(0, cols, 1024):
        col = first + tl.arange(0, 1024)
        x = tl.load(x_ptr + start + col, col < cols) * tl.load(weight_ptr + col, col < cols)
        tl.store(out_ptr + start + col, x / total, col < cols)


def test_traffic_is_exact_for_a_million_like_programs():
    rows, cols = 1_000_000, 3000
    result = survey(_two_passes, (rows,), meta(rows, cols), meta(cols), meta(rows, cols), cols)
    size = rows * cols * 4
    assert result.exact and result.flops == rows * 3 * (3 * 1024 + 1)
    assert result.traffic == {
        "x_ptr": Traffic(2 * size, 0, size, 0, reread=size),
        "weight_ptr": Traffic(size, 0, cols * 4, 0),
        "out_ptr": Traffic(0, size, 0, size),
    }


@triton.jit
def _triangle(x_ptr, ends_ptr, tiles, LOADED: tl.constexpr):
    tile = tl.program_id(0) % tiles
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total, source = tl.zeros((64, 64), tl.float32), x_ptr + at
    for _ in range(tl.load(ends_ptr + tile) if LOADED else tile + 1):
        total = tl.dot(tl.load(source), total, total)
        source += 4096
    tl.store(x_ptr + at, total)


def test_unlike_programs_give_a_close_estimate():
    args = (meta(500, 4096), meta(500, dtype=torch.int32), 500)
    result = survey(_triangle, (500 * 37,), *args, LOADED=False)
    assert not result.exact and result == survey(_triangle, (500 * 37,), *args, LOADED=False)
    assert result.dot_flops == pytest.approx(37 * 500 * 501 // 2 * 2 * 64**3, rel=0.01)
    guess = survey(_triangle, (4,), *args, LOADED=True)
    assert guess.guessed and not guess.exact and not result.guessed
