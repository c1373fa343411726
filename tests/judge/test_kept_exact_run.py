"""Situations that a kernel is in for good reasons, and in which it still has an exact run."""

import ctypes

import pytest
import torch
import triton
import triton.language as tl
from checking import declare, load, search
from locations import INPUTS

import kernelgauge as kg

pytestmark = pytest.mark.usefixtures("in_tmp")


BF16 = torch.bfloat16
CASES = INPUTS / "judge/kept_exact_run.py"
TABLE = (torch.arange(256) / 7 + 1).sin().to(BF16)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(BF16)


@pytest.mark.parametrize(
    "situation",
    [
        *("a_copy_of_the_weights", "weights_in_another_layout", "a_wider_tolerance"),
        *("a_float32_table", "a_bfloat16_table", "a_table_in_the_reference"),
        *("a_PTX_cast", "stochastic_rounding", "stochastic_rounding_in_torch"),
        *("truncation_by_a_shift", "a_shorter_table_in_the_reference"),
        pytest.param("torch_compile", marks=pytest.mark.slow),
    ],
)
def test_a_scaling_by_a_hair_is_caught_in_bfloat16(situation):
    def judge(twin):
        op = load(f"{CASES}::{twin}_with_{situation}")
        kg.assert_matches(
            op.kernel, op.reference, {"x": normal(8, 64)}, tolerance=op.tolerance.get("")
        )

    judge("fixed")
    with pytest.raises(AssertionError, match="in float64"):
        judge("broken")


def test_a_table_that_the_reference_never_computes_is_allowed_its_rounding():
    def kernel(x, factor):
        return (x.float() * (TABLE[64:128].float() * factor)).to(x.dtype)

    def reference(x):
        return (x * (torch.arange(64, 128) / 7 + 1).sin()).to(x.dtype)

    inputs = {"x": normal(32, 64)}
    kg.assert_matches(lambda x: kernel(x, 1.0), reference, inputs)
    with pytest.raises(AssertionError, match="do not average out"):
        kg.assert_matches(lambda x: kernel(x, 1.01), reference, inputs)


def test_weights_that_the_kernel_has_joined_are_exact():
    gain, shift = normal(64, seed=1), normal(64, seed=2)
    joined = torch.cat([gain, shift])

    def judge(factor):
        kg.assert_matches(
            lambda x: ((x.float() * joined[:64] * joined[64:]) * factor).to(x.dtype),
            lambda x: (x.float() * gain * shift).to(x.dtype),
            {"x": normal(8, 64)},
        )

    judge(1.0)
    with pytest.raises(AssertionError, match="in float64"):
        judge(1.0001)


def test_weights_that_differ_by_more_than_a_rounding_fail():
    ours, theirs = TABLE[:64].clone(), TABLE[:64].clone()
    ours[5] *= 1.5
    with pytest.raises(AssertionError, match="only in column 5"):
        kg.assert_matches(lambda x: x * ours, lambda x: x * theirs, {"x": normal(8, 64)})


@triton.jit
def _drop_bits(x_ptr, out_ptr, MASK: tl.constexpr):
    at = tl.program_id(0)
    bits = (tl.load(x_ptr + at) * 1.5).to(tl.int32, bitcast=True)
    tl.store(out_ptr + at, (bits & MASK).to(tl.float32, bitcast=True))


@pytest.mark.parametrize("kept", [1, 4, 11])
def test_bits_that_are_dropped_on_purpose_are_not_put_back(kept):
    def kernel(x, kept):
        out = x.new_empty(len(x))
        _drop_bits[(len(x),)](x.contiguous(), out, -(1 << 24 - kept))
        return out

    def reference(x):
        mantissa, exponent = (x * 1.5).frexp()
        return (mantissa * 2**kept).trunc() * torch.exp2(exponent.float() - kept)

    def build(make, n):
        return {"x": make.tensor(n, low=1, high=64)}

    params = {"n": kg.size(1, 20)}
    right = declare(lambda x: kernel(x, kept), reference, build, params=params)
    wrong = declare(lambda x: kernel(x, kept + 1), reference, build, params=params)
    assert search(right, examples=40).status == "passed"
    assert search(wrong, examples=40).status == "failed"


@triton.jit
def _narrow_fma(x_ptr, out_ptr, count, factor):
    at = tl.arange(0, 256)
    x = tl.load(x_ptr + at, at < count, 0.0)
    operands = [(x.to(tl.float32) * factor).to(tl.bfloat16), x]
    asm: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $2;"
    y = tl.inline_asm_elementwise(asm, "=r,r,r", operands, tl.bfloat16, True, 2)
    tl.store(out_ptr + at, y, at < count)


def test_ptx_that_computes_in_a_narrow_type_is_allowed_its_roundings():
    def op(factor):
        def kernel(x):
            _narrow_fma[(1,)](x.contiguous(), out := x.new_empty(len(x)), len(x), factor)
            return out

        return declare(kernel, lambda x: x * 0.3 * x + x, params={"n": kg.size(1, 256)})

    assert search(op(0.3), BF16, examples=60).status == "passed"
    assert search(op(0.31), BF16, examples=60).status == "failed"


@triton.jit
def _decay(p_ptr, rate, seed):
    at = tl.arange(0, 4)
    bits = (tl.load(p_ptr + at).to(tl.float32) * (1 - rate)).to(tl.int32, bitcast=True)
    bits += tl.randint(seed, at).to(tl.int32) & 0xFFFF
    tl.store(p_ptr + at, (bits & -65536).to(tl.float32, bitcast=True))


def test_stochastic_rounding_may_drift_over_steps_but_not_decay_the_wrong_way():
    def op(rate):
        def kernel(p, seed):
            _decay[(1,)](p, rate, seed)

        def reference(p, seed):
            p.mul_(1 - 5e-4)

        def build(make):
            return {"p": make.tensor(4, contiguous=True), "seed": 100 + make.step}

        return declare(kernel, reference, build, params={}, mutates=["p"], steps=20)

    assert search(op(5e-4), BF16, examples=12).status == "passed"
    assert search(op(-5e-4), BF16, examples=12).failures[0].finding.cause == "logic"


def write_natively(target, values):
    """As an extension does, which no dispatch mode sees and which asks Python for no address."""
    with torch._C._DisableTorchDispatch():
        target.copy_(values())
    return target


def native_sum(x):
    return write_natively(x.new_empty(()), lambda: x.double().sum())


def native_into_zeros(x):
    return write_natively(x.new_zeros(()), lambda: x.double().sum()) * 1


def native_with_its_own_memory(x):
    with torch._C._DisableTorchDispatch():
        bits = x.double().sum().to(x.dtype).view(torch.int16).item()
    return torch.frombuffer((ctypes.c_int16 * 1)(bits), dtype=x.dtype)[0]


@pytest.mark.parametrize("kernel", [native_sum, native_into_zeros, native_with_its_own_memory])
def test_a_native_sum_is_known_for_one_whatever_its_value(kernel):
    x = torch.tensor([100.0, 0.25, 0.125], dtype=BF16)  # the sum rounds to a multiple of a half
    kg.assert_matches(kernel, lambda x: x.sum(), {"x": x}, devices=["cpu"])
    op = declare(kernel, lambda x: x.sum(), devices=["cpu"])
    result = search(op, BF16, examples=30)
    assert (result.status, "no exact run" in result.notes[0]) == ("passed", True)


def test_a_native_update_that_is_too_small_to_show_is_no_fault_of_logic():
    def build(make, n):
        return {"p": make.tensor(n, low=1, high=2), "g": make.tensor(n, low=-1, high=1) * 2.0**-n}

    def kernel(p, g):
        write_natively(p, lambda: p.double() - g)

    def reference(p, g):
        p.sub_(g)

    op = declare(kernel, reference, build, params={"n": kg.size(1, 16)}, mutates=["p"])
    assert search(op, BF16, examples=30).status == "passed"
