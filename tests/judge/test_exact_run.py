"""The exact run sees a tiny fault of logic in any kernel, and says so where it cannot be had."""

import ctypes
import dataclasses
import json
import re
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from checking import cli, declare, kinds, load, search, write_ops
from locations import FAULTS
from triton.tools.tensor_descriptor import TensorDescriptor

import kernelgauge as kg

pytestmark = pytest.mark.usefixtures("in_tmp")

BF16 = torch.bfloat16
SLIP = 1.0001


def values(*shape, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@triton.jit
def _through_table(table_ptr, out_ptr, factor):
    at = tl.arange(0, 16)
    x_ptr = tl.load(table_ptr).to(tl.pointer_type(tl.bfloat16))
    tl.store(out_ptr + at, tl.load(x_ptr + at).to(tl.float32) * factor)


def through_table(x, factor):
    out, third = torch.empty_like(x), x / 3
    _through_table[(1,)](torch.tensor([third.data_ptr()]), out, factor)
    return out


@triton.jit
def _atomics(x_ptr, sum_ptr, top_ptr, factor):
    x = tl.load(x_ptr + tl.program_id(0)).to(tl.float32) * factor / 3
    tl.atomic_add(sum_ptr, x)
    tl.atomic_max(top_ptr, x)


def atomics(x, factor):
    total, top = torch.zeros(1), torch.full((1,), -torch.inf)
    _atomics[(len(x),)](x, total, top, factor)
    return total.to(BF16), top.to(BF16)


@triton.jit
def _product(a, b, out, factor):
    total = tl.dot(a.load([0, 0]), b.load([0, 0]))
    out.store([0, 0], (total * factor).to(tl.bfloat16))


def product(x, factor):
    out = torch.empty(32, 32, dtype=BF16)
    _product[(1,)](*(TensorDescriptor.from_tensor(one, [32, 32]) for one in (x, x, out)), factor)
    return out


@torch.library.custom_op("exact_test::third", mutates_args=())
def custom_op(x: torch.Tensor, factor: float) -> torch.Tensor:
    return through_table(x, factor)


KERNELS = {
    "pointer table": (through_table, lambda x: x / 3, values(16)),
    "atomics": (
        atomics,
        lambda x: ((x.float() / 3).sum()[None].to(BF16), x.max()[None] / 3),
        values(16),
    ),
    "descriptors": (product, lambda x: x @ x, values(32, 32)),
    "fp8": (
        product,
        lambda x: (x.float() @ x.float()).to(BF16),
        values(32, 32, dtype=torch.float8_e4m3fn),
    ),
    "custom op": (custom_op, lambda x: x / 3, values(16)),
    "plain torch": (lambda x, factor: x * (factor / 3), lambda x: x / 3, values(16)),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_result_that_is_scaled_by_a_hair_fails_in_bfloat16(name):
    kernel, reference, x = KERNELS[name]
    kg.assert_matches(lambda x: kernel(x, 1.0), reference, {"x": x})
    with pytest.raises(AssertionError, match="in float64"):
        kg.assert_matches(lambda x: kernel(x, SLIP), reference, {"x": x})


@triton.jit
def _above_second(x_ptr, out_ptr, rank):
    x = tl.load(x_ptr + tl.arange(0, 16)).to(tl.float32)
    low, high = tl.min(x), tl.max(x)
    for _ in range(32):  # enough to meet in float32, and not in float64
        middle = (low + high) / 2
        is_below = tl.sum((x >= middle).to(tl.int32)) >= rank
        low, high = tl.where(is_below, middle, low), tl.where(is_below, high, middle)
    tl.store(out_ptr + tl.arange(0, 16), (x > low).to(tl.int32))


def test_an_integer_that_needs_rounding_to_be_right_passes():
    def kernel(x, rank=2):
        _above_second[(1,)](x, out := torch.empty(16, dtype=torch.int32), rank)
        return out

    def reference(x):
        return (x > x.topk(2).values[1]).int()

    kg.assert_matches(kernel, reference, {"x": values(16)})
    with pytest.raises(AssertionError, match="1 of 16 elements wrong"):
        kg.assert_matches(lambda x: kernel(x, 3), reference, {"x": values(16)})


def test_so_does_a_gradient_and_a_later_step():
    x = values(16).requires_grad_()
    with pytest.raises(AssertionError, match=r"gradient: x\.grad"):
        kg.assert_matches(lambda x: x * SLIP - x.detach() * (SLIP - 1), lambda x: x * 1, {"x": x})

    def build(make, n):
        return {"x": make.tensor(n), "step": make.step}

    def decay(x, step, slip=1.0):
        x.mul_(0.9 * (slip if step == 3 else 1))

    op = declare(lambda **kw: decay(**kw, slip=SLIP), decay, build, mutates=["x"], steps=4)
    [failure] = search(op, BF16).failures
    assert (failure.finding.step, failure.finding.cause) == (3, "logic")


TABLE = (torch.arange(64) / 7).sin().to(BF16)


def in_place_through_a_pointer(x):
    out = x.float().contiguous() + 0
    memory = np.ctypeslib.as_array((ctypes.c_float * len(out)).from_address(out.data_ptr()))
    memory *= np.sin(np.arange(len(out)) / 7)
    return (out + 0).to(x.dtype)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: torch.from_numpy(x.float().numpy() * np.sin(np.arange(len(x)) / 7)).to(x.dtype),
        in_place_through_a_pointer,
    ],
    ids=["NumPy", "native code"],
)
def test_with_no_exact_run_the_noise_decides_and_the_pass_says_so(kernel):
    def reference(x):
        return x * (torch.arange(len(x)) / 7).sin().to(x.dtype)

    result = search(declare(kernel, reference), BF16, examples=10)
    assert result.status == "passed"
    assert "no exact run" in result.notes[0]
    assert kinds(search(declare(lambda x: kernel(x) * 1.2, reference), BF16)) == ["mismatch"]


def test_a_number_that_numpy_computed_is_no_exact_constant():
    op = declare(
        lambda x: torch.tensor(x.numpy().cumsum()[-1]),
        lambda x: x.sum(),
        params={"n": kg.size(200, 300)},
    )
    result = search(op, examples=60)
    assert (result.status, "it computes in NumPy" in result.notes[0]) == ("passed", True)


def test_a_table_that_both_sides_share_is_no_obstacle():
    op = declare(lambda x: x * TABLE[: len(x)] * SLIP, lambda x: x * TABLE[: len(x)])
    assert search(op, BF16).failures[0].finding.cause == "logic"


def test_an_approximation_fails_with_a_hint_and_passes_once_it_is_declared():
    def outcome(kernel, tolerance=None):
        op = declare(kernel, lambda x: F.gelu(x), tolerance=tolerance)
        return search(op, BF16, examples=40)

    def with_tanh(x):
        return F.gelu(x, approximate="tanh")

    with pytest.raises(AssertionError, match=r"kg\.tol\(approximates=0\.0"):
        kg.assert_matches(with_tanh, lambda x: F.gelu(x), {"x": values(64)})
    declared = kg.tol(approximates=1e-2, reason="the tanh form")
    assert outcome(with_tanh, declared).status == "passed"
    assert outcome(with_tanh, kg.tol(scale=1000)).failures[0].finding.cause == "logic"
    assert outcome(lambda x: with_tanh(x) * 1.02, declared).status == "failed"
    with pytest.raises(ValueError, match="approximates"):
        kg.tol(approximates=-1)


GELU = """
@kg.op(
    kernel=lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    reference=lambda x: torch.nn.functional.gelu(x),
    params={{"n": kg.size(1, 300)}},
    dtypes=["bfloat16"],
    tolerance={},
)
def gelu(make, n):
    return {{"x": make.tensor(n, grad=True)}}
"""


@pytest.mark.long
def test_the_suggested_approximation_passes_at_the_first_try(in_tmp):
    code, output = cli("check", write_ops(in_tmp / "gelu.py", GELU.format(None)), "--examples", 40)
    advice = re.search(r"same formula in the reference, or else declare (kg\.tol\(.*\))", output)
    assert (code, bool(advice)) == (1, True)
    declared = write_ops(in_tmp / "declared.py", GELU.format(advice[1]))
    assert cli("check", declared, "--examples", 40, "--seed", 1)[0] == 0


def test_a_result_that_zeros_would_pass_makes_the_op_unchecked():
    def both(x):
        return x * 2, x * 3

    result = search(declare(both, both, tolerance={"1": kg.tol(scale=1e9)}))
    assert (result.status, "pass for result[1]" in result.unchecked[0]) == ("unchecked", True)
    always_zero = declare(lambda x: (x * 2, x - x), lambda x: (x * 2, x * 0))
    assert search(always_zero).status == "passed"


@pytest.mark.parametrize(
    ("name", "dtype", "cause", "words", "line"),
    [
        ("variance_padding", BF16, "logic", "by program (0, 0, 0) of", "tl.store"),
        ("undeclared_tf32", torch.float32, "rounding", "multiplies in tf32", "tl.dot"),
        ("one_pass_variance", torch.float32, "rounding", "", "mean"),
        ("square_overflows_half", torch.float16, "rounding", "float16", "*"),
        ("zero_row_divides", torch.float32, "logic", "The NaN first appears at", "/"),
    ],
)
def test_a_finding_names_its_cause_and_its_line(name, dtype, cause, words, line):
    finding = search(load(f"{FAULTS / name}.py::broken"), dtype, examples=60).failures[0].finding
    assert (finding.cause, words in finding.message) == (cause, True)
    assert line in (FAULTS / f"{name}.py").read_text().splitlines()[finding.source.line - 1]


OP = """
@kg.op(
    kernel=lambda x: {},
    reference=lambda x: (x.float() / 3).to(x.dtype),
    params={{"n": kg.size(1, 99)}},
    dtypes=["bfloat16"],
    workloads=[{{"n": 512}}],
)
def third(make, n):
    return {{"x": make.tensor(n, 8)}}
"""


def test_a_pass_says_how_sharp_it_was(in_tmp):
    file = write_ops(in_tmp / "ops.py", OP.format("x / 3"))
    code, output = cli("check", file, "--examples", 5, "--json", "out.json")
    [op] = json.loads((in_tmp / "out.json").read_text())["ops"]
    result = op["dtypes"]["bfloat16"]["outputs"]["result"]
    assert (code, result["cases"], result["judged"], result["exact"]) == (0, 5, 5, 5)
    assert "catches    a relative error of 1e-05, in float64: result" in output
    slipped = write_ops(in_tmp / "ops.py", OP.format(f"x / 3 * {1 + result['sharpness']}"))
    assert cli("check", slipped, "--examples", 5)[0] == 1


def test_sharpness_is_not_left_at_that_of_a_case_whose_result_cancels():
    def nearly_cancelled(x):
        return (x + 3e4 if len(x) < 8 else x).double().sub(3e4 * (len(x) < 8)).to(x.dtype)

    result = search(declare(nearly_cancelled, nearly_cancelled, params={"n": kg.size(1, 40)}))
    assert result.sharpness < 1e-4


def test_a_cut_off_that_few_elements_reach_gets_the_hint_only_if_it_is_tiny():
    def message(cut_off):
        def softplus(x):
            return torch.where(x > cut_off, x, F.softplus(x))

        with pytest.raises(AssertionError, match="elements wrong") as caught:
            x = torch.linspace(-9, 9, 64).to(BF16)
            kg.assert_matches(softplus, lambda x: F.softplus(x), {"x": x})
        return str(caught.value)

    assert "approximates=0.0003" in message(7.5)
    assert "approximates" not in message(4)


def test_repro_and_an_exported_script_show_what_only_the_exact_run_sees(in_tmp):
    file = write_ops(in_tmp / "hair.py", OP.format(f"x * {SLIP / 3}"))
    code, output = cli("repro", search(load(file), BF16).failures[0].bundle, "--export", "s.py")
    assert (code, "in the same way" in output, "error (rel)" in output) == (1, True, True)
    with pytest.raises(AssertionError, match="in float64"):
        runpy.run_path("s.py", run_name="__main__")
    write_ops(file, OP.format("x / 3"))
    runpy.run_path("s.py", run_name="__main__")


@pytest.mark.long
def test_compare_shows_a_kernel_that_got_less_accurate_and_still_passes(in_tmp):
    for name, kernel in (("base", "x / 3"), ("new", "x * 0.7 * 1.3 / 0.7 / 1.3 / 3")):
        file = write_ops(in_tmp / "ops.py", OP.format(kernel))
        assert cli("bench", file, "--device=cpu", "--processes=1", f"--out={name}.json")[0] == 0
    code, output = cli("compare", "base.json", "new.json")
    assert (code, "RMS error" in output) == (1, True)


def test_a_config_is_named_only_if_the_failure_needs_it():
    op = load(f"{FAULTS}/one_config_of_twelve.py::fixed")
    always = dataclasses.replace(op, kernel=lambda **inputs: op.kernel(**inputs) * 2)
    assert search(always).failures[0].circumstances == ()
