"""The `capture` command on small libraries: it records, writes a declaration and tries it."""

import re
import subprocess
import sys

import pytest
from projects import TRITON, captured_declaration, kernelgauge, write

LIBRARY = (
    TRITON
    + """
@triton.jit
def _row_sums(x_ptr, y_ptr, cols, scale, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for block in range(cols // BLOCK):  # the tail is lost
        total += tl.load(x_ptr + tl.program_id(0) * cols + block * BLOCK + tl.arange(0, BLOCK))
    tl.store(y_ptr + tl.program_id(0), tl.sum(total) * scale)

def row_sums(x, scale=1.0):
    assert x.is_cuda
    y = x.new_empty(len(x))
    _row_sums[(len(x),)](x, y, x.shape[1], scale, 64)
    return y

def whole_blocks(x, scale=1.0):
    assert x.shape[1] % 64 == 0, "columns must come in blocks of 64"
    assert x.is_contiguous()
    return row_sums(x, scale), len(x)

def reference(input, factor=1.0):
    return (input.float().sum(1) * factor).to(input.dtype)
"""
)
SCRIPT = """
import torch
from library import whole_blocks

for cols in (64, 128, 512):
    whole_blocks(torch.randn(8, cols, device="cuda"), scale=0.5 if cols > 64 else 2.0)
"""
REFUSED = """
import contextlib, library, torch

with contextlib.suppress(AssertionError):
    library.whole_blocks(torch.ones(2, 3))
"""


def capture(folder, kernel, *command, reference="library:reference"):
    write(folder, {"library.py": LIBRARY, "train.py": SCRIPT})
    options = ["--kernel", kernel, "--reference", reference, "--out", "ops.py"] if kernel else []
    return kernelgauge(folder, "capture", *options, "--", *command or (sys.executable, "train.py"))


@pytest.mark.slow
def test_calls_at_three_round_sizes_lead_to_the_tail_bug(tmp_path):
    code, output = capture(tmp_path, "library:row_sums")
    assert (code, "FAILED row_sums" in output) == (0, True), output
    code, output = kernelgauge(tmp_path, "check", "ops.py", "--bundles=others")
    assert (code, "mismatch" in output) == (1, True)
    assert '"scale": [2.0, 0.5]' in (tmp_path / "ops.py").read_text()
    code, output = capture(tmp_path, "library:row_sums")
    assert (code, "ops.py exists" in output) == (2, True)


@pytest.mark.slow
@pytest.mark.long
def test_sizes_and_layouts_that_the_op_refuses_are_narrowed_and_marked(tmp_path):
    code, output = capture(tmp_path, "library:whole_blocks")
    assert (code, "PASSED whole_blocks" in output) == (0, True), output
    text = (tmp_path / "ops.py").read_text()
    assert "multiple_of=64),  # Narrowed" in text and "contiguous=True" in text
    assert "# Not checked: the results that only the kernel returns" in text


SHAPES = (
    TRITON
    + """
@triton.jit
def _negate(x_ptr, y_ptr, batch_stride, row_stride, WIDTH: tl.constexpr):
    at = tl.program_id(0) * batch_stride + tl.program_id(1) * row_stride + tl.arange(0, WIDTH)
    tl.store(y_ptr + at, -tl.load(x_ptr + at))

def negate(x):
    batch, tokens, width = x.shape
    y = torch.empty_like(x := x.contiguous())
    _negate[(batch, tokens)](x, y, tokens * width, width, width)
    return y

def negate_either(x, other):
    assert other is None or other.stride(0) == 1
    x = x.contiguous() if other is None else other
    _negate[(1, len(x))](x, y := x.new_empty(len(x)), 0, 1, 1)
    return y

def minus_either(x, other):
    return -(x if other is None else other)

def up_to_40(x):
    assert x.shape[1] <= 40
    y = torch.empty_like(x := x.contiguous())
    _negate[(1, len(x))](x, y, 0, 32, 32)
    return y

class Dispatcher:
    def warmup(self): ...

    def __call__(self, x):
        if len(x) == 1 or not x.is_contiguous():
            return -x
        _negate[(1, x.numel())](x, y := torch.empty_like(x), 0, 1, 1)
        return y

with_shortcuts = Dispatcher()

def whole_words(x):
    assert x.numel() % 4 == 0
    return negate_either(x.flatten(), None).view(x.shape)

def not_both_one(x, y):
    assert x.shape[0] + y.shape[0] > 2
    return torch.cat([x, y])

def minus(x):
    return -x

def scale_some(x, scales):
    return torch.cat([x[:, : len(scales)] * scales, x[:, len(scales) :]], 1)

if __name__ == "__main__":
    negate(torch.randn(1, 32, 32, device="cuda"))
    for function in (up_to_40, with_shortcuts):
        function(torch.randn(7, 32, device="cuda"))
    whole_words(torch.randn(64, 60, device="cuda"))
    not_both_one(torch.randn(900, device="cuda"), torch.randn(500, device="cuda"))
    for other in (None, torch.randn(9, device="cuda")):
        negate_either(torch.randn(7, device="cuda"), other)
    for rows, cols, some in ((5, 40, 40), (9, 64, 13), (3, 50, 20)):
        scale_some(torch.randn(rows, cols, device="cuda"), torch.randn(some, device="cuda"))
"""
)


def declaration_of(folder, name, reference, verdict="PASSED"):
    write(folder, {"shapes.py": SHAPES})
    return captured_declaration(folder, "shapes", name, reference, verdict)


@pytest.mark.slow
@pytest.mark.long
def test_a_batch_of_one_and_a_square_are_freed_and_a_tile_takes_powers_of_two(tmp_path):
    text = declaration_of(tmp_path, "negate", "minus")
    assert "make.tensor(batch, tokens, width)" in text
    assert '"batch": kg.size(1, 5),' in text and '"tokens": kg.size(1, 67),' in text
    assert '"width": [1, 2, 4, 8, 16, 32, 64],  # Narrowed' in text


@pytest.mark.slow
@pytest.mark.long
def test_a_size_that_may_not_pass_another_keeps_its_range(tmp_path):
    text = declaration_of(tmp_path, "scale_some", "scale_some")
    assert "scales_n <= cols," in text and text.count("kg.size(1, ") == 3


@pytest.mark.slow
@pytest.mark.long
def test_the_layout_of_an_optional_input_is_tried_where_it_is_given(tmp_path):
    text = declaration_of(tmp_path, "negate_either", "minus_either")
    assert 'contiguous="rows") if with_other else None' in text


@pytest.mark.slow
def test_a_missing_mask_below_a_stated_limit_stays_a_finding(tmp_path):
    assert '"cols": kg.size(1, 40),  # Narr' in declaration_of(
        tmp_path, "up_to_40", "minus", "FAILED"
    )


@pytest.mark.slow
@pytest.mark.long
def test_a_size_of_one_that_goes_round_the_kernel_stays_a_finding(tmp_path):
    text = declaration_of(tmp_path, "with_shortcuts", "minus", "FAILED")
    assert '"rows": kg.size(1, 15),' in text and "contiguous" not in text


@pytest.mark.slow
@pytest.mark.long
def test_a_rule_about_a_product_is_not_taken_for_an_order(tmp_path):
    text = declaration_of(tmp_path, "whole_words", "minus")
    assert "multiple_of=" in text and "where=" not in text


@pytest.mark.slow
@pytest.mark.long
def test_a_rule_that_only_the_least_sizes_break_is_found(tmp_path):
    assert "kg.size(2, " in declaration_of(tmp_path, "not_both_one", "not_both_one")


GROUPS = """
import torch

def all_pairs(x, groups):
    parts = x.view(len(x), groups, -1).transpose(0, 1)
    return (parts @ parts.mT).sum((0, 2))

if __name__ == "__main__":
    for rows, cols, groups in ((4000, 6, 3), (50, 10, 5), (30, 8, 2)):
        all_pairs(torch.randn(rows, cols, device="cuda"), groups)
"""


@pytest.mark.slow
@pytest.mark.long
def test_a_size_that_costs_its_square_stays_low_and_groups_divide_their_size(tmp_path):
    write(tmp_path, {"pairs.py": GROUPS})
    code, output = capture(
        tmp_path, "pairs:all_pairs", sys.executable, "pairs.py", reference="pairs:all_pairs"
    )
    assert (code, "PASSED all_pairs" in output) == (0, True), output
    text = (tmp_path / "ops.py").read_text()
    assert "cols % groups == 0" in text and '"cols": kg.size(1, 21)' in text
    assert 500 < int(re.search(r'"rows": kg.size\(1, (\d+)', text)[1]) < 3000


@pytest.mark.slow
@pytest.mark.long
def test_a_projects_declarations_run_under_its_pytest_but_not_in_a_capture(tmp_path):
    declaration = "import kernelgauge as kg\nfrom library import reference\n\n"
    declaration += "@kg.op(kernel=reference, reference=reference, dtypes=['float32'])\n"
    declaration += "def op(make):\n    return {'input': make.tensor(2, 3)}\n"
    write(tmp_path, {"suites/op.py": declaration, "test_any.py": "def test():\n    import train\n"})
    command = [sys.executable, "-P", "-m", "pytest", "-q", "--kg-examples=2"]
    assert "1 passed" in capture(tmp_path, None, *command)[1]
    done = subprocess.run([*command, "suites"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in done.stdout


@pytest.mark.slow
@pytest.mark.long
def test_with_no_kernel_the_functions_are_listed_even_from_a_folder_named_triton(tmp_path):
    script = SCRIPT.replace("from library", "from mylib.triton.sums")
    write(tmp_path, {"mylib/triton/sums.py": LIBRARY, "drive.py": script})
    code, output = capture(tmp_path, None, sys.executable, "drive.py")
    listed = [line.split() for line in output.splitlines() if line.startswith("  mylib")]
    names = [f"mylib.triton.sums:{name}" for name in ("whole_blocks", "row_sums")]
    assert (code, listed) == (0, [[name, "_row_sums"] for name in names])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "command", "said"),
    [
        ("library", [], "must be MODULE:NAME"),
        ("nowhere:f", [], "No module named 'nowhere'"),
        ("library:row_sum", [], "did you mean row_sums?"),
        ("library:_row_sums", [], "is a Triton kernel"),
        ("library:row_sums", ["sh", "-c", "exit 7"], "failed with exit code 7"),
        ("library:row_sums", ["true"], "made no call of library:row_sums"),
        ("library:whole_blocks", [sys.executable, "-c", REFUSED], "it raised AssertionError: col"),
        ("library:row_sums", ["no-such-program"], "cannot run no-such-program"),
    ],
)
@pytest.mark.long
def test_wrong_usage_writes_nothing(tmp_path, kernel, command, said):
    code, output = capture(tmp_path, kernel, *command)
    assert (code, said in output, (tmp_path / "ops.py").exists()) == (2, True, False), output


@pytest.mark.long
def test_a_file_that_would_hide_the_library_is_refused(tmp_path):
    options = ["--kernel", "norms.rms:f", "--reference", "plain:f", "--out", "norms.py"]
    code, output = kernelgauge(tmp_path, "capture", *options, "--", "true")
    assert (code, "norms.py would hide the module norms" in output) == (2, True), output


ROTATING = (
    TRITON
    + """
@triton.jit
def _twice(x_ptr):
    tl.store(x_ptr + tl.program_id(0), 2 * tl.load(x_ptr + tl.program_id(0)))

class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        _twice[(x.numel(),)](y := x.clone(memory_format=torch.contiguous_format))
        return y

    @staticmethod
    def backward(ctx, grad):
        assert grad.is_contiguous()
        return grad * 2

def rotate(x, turns):
    assert (x == x).all()
    return Twice.apply(x), turns.real * 2

def reference(x, turns):
    return 2 * x, turns.real * 2

if __name__ == "__main__":
    for n in (5, 8, 11, 40):
        x = torch.randn(n, device="cuda", requires_grad=True)
        rotate(x, torch.randn(n, dtype=torch.complex64, device="cuda"))
"""
)


@pytest.mark.slow
@pytest.mark.long
def test_complex_inputs_a_backward_pass_that_refuses_strides_and_a_wrapper_that_needs_values(
    tmp_path,
):
    write(tmp_path, {"turn.py": ROTATING})
    code, output = capture(
        tmp_path, "turn:rotate", sys.executable, "turn.py", reference="turn:reference"
    )
    assert (code, "PASSED rotate" in output) == (0, True), output
    text = (tmp_path / "ops.py").read_text()
    assert (
        "torch.view_as_complex(make.tensor(turns_n, 2, " in text
        and "contiguous_upstream=True" in text
    )
    assert "# No workloads, since their dry run is incomplete: overflow" in text
