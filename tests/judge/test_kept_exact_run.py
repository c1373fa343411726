"""Situations that a kernel is in for good reasons, and in which it still has an exact run."""

import copy
import ctypes
import functools

import pytest
import torch
import triton
import triton.language as tl
from checking import declare, search

import kernelgauge as kg

pytestmark = pytest.mark.usefixtures("in_tmp")

BF16 = torch.bfloat16
SLIP = 1.0001
PLAIN, PTX, STOCHASTIC, TRUNCATED = range(4)


def normal(*shape, dtype=BF16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@triton.jit
def _scale(x_ptr, weight_ptr, out_ptr, factor, CAST: tl.constexpr):
    column = tl.arange(0, 64)
    at = tl.program_id(0) * 64 + column
    y = tl.load(x_ptr + at).to(tl.float32) * tl.load(weight_ptr + column).to(tl.float32) * factor
    if CAST == 1:
        y = tl.inline_asm_elementwise("cvt.rn.bf16.f32 $0, $1;", "=h,f", [y], tl.bfloat16, True, 1)
    elif CAST == 2:
        noise = tl.randint(7, at).to(tl.int32) & 0xFFFF
        y = (y.to(tl.int32, bitcast=True) + noise & -65536).to(tl.float32, bitcast=True)
    elif CAST == 3:
        y = (y.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(out_ptr + at, y)


def scale(x, weight, factor, cast=PLAIN):
    out = torch.empty_like(x)
    _scale[(len(x),)](x, weight, out, factor, cast)
    return out


def times(x, weight):
    return (x.float() * weight.float()).to(x.dtype)


def waves(count):
    return (torch.arange(count) / 7 + 1).sin()


@functools.cache
def table(dtype):
    return waves(256).to(dtype)


def stochastic_in_torch(x, factor):
    bits = (x.float() * WEIGHT.float() * factor).view(torch.int32)
    return (bits + torch.randint_like(bits, 1 << 16) & -65536).view(torch.float32).to(x.dtype)


WEIGHT = normal(64, seed=1)
COPY = copy.deepcopy(WEIGHT)
MATRIX = normal(64, 64, seed=2)
TRANSPOSED = MATRIX.T.contiguous().float()


def by_weight(x):
    return times(x, WEIGHT)


def by_waves(x):
    return times(x, waves(64))


SITUATIONS = {
    "a copy of the weights": (lambda x, factor: scale(x, COPY, factor), by_weight),
    "weights in another layout": (
        lambda x, factor: (x.float() @ TRANSPOSED.T * factor).to(x.dtype),
        lambda x: x @ MATRIX,
    ),
    "a float32 table": (lambda x, factor: scale(x, table(torch.float32), factor), by_waves),
    "a bfloat16 table": (lambda x, factor: scale(x, table(BF16), factor), by_waves),
    "a table in the reference": (
        lambda x, factor: scale(x, waves(64).to(x.device), factor),
        lambda x: times(x, table(torch.float32)[:64]),
    ),
    "a PTX cast": (lambda x, factor: scale(x, WEIGHT, factor, PTX), by_weight),
    "stochastic rounding": (lambda x, factor: scale(x, WEIGHT, factor, STOCHASTIC), by_weight),
    "stochastic rounding in torch": (stochastic_in_torch, by_weight),
    "truncation by a shift": (lambda x, factor: scale(x, WEIGHT, factor, TRUNCATED), by_weight),
}


def assert_is_sharp(kernel, reference, **options):
    inputs = {"x": normal(8, 64)}
    for dtype in (BF16, torch.float32):
        table(dtype)
    kg.assert_matches(lambda x: kernel(x, 1.0), reference, inputs, **options)
    with pytest.raises(AssertionError, match="in float64"):
        kg.assert_matches(lambda x: kernel(x, SLIP), reference, inputs, **options)


@pytest.mark.parametrize("name", SITUATIONS)
def test_a_scaling_by_a_hair_is_caught_in_bfloat16(name):
    assert_is_sharp(*SITUATIONS[name])


def test_a_wider_tolerance_leaves_the_logic_as_sharp():
    assert_is_sharp(*SITUATIONS["a copy of the weights"], tolerance=kg.tol(scale=100))


@pytest.mark.slow
def test_the_triton_that_inductor_generates_has_an_exact_run():
    @torch.compile
    def compiled(x, factor):
        # Only the generated code has the factor, so the function as it was written would pass.
        y = x.float().tanh() * (factor if torch.compiler.is_compiling() else 1.0)
        return y.to(x.dtype)

    assert_is_sharp(compiled, lambda x: x.float().tanh().to(x.dtype))


def test_a_table_that_the_reference_never_computes_is_allowed_its_rounding():
    def kernel(x, factor):
        return (x.float() * (table(BF16)[64:128].float() * factor)).to(x.dtype)

    def reference(x):
        return times(x, (torch.arange(64, 128) / 7 + 1).sin())

    inputs = {"x": normal(32, 64)}
    table(BF16)
    kg.assert_matches(lambda x: kernel(x, 1.0), reference, inputs)
    with pytest.raises(AssertionError, match="do not average out"):
        kg.assert_matches(lambda x: kernel(x, 1.01), reference, inputs)


def test_weights_that_differ_by_more_than_a_rounding_fail():
    other = WEIGHT.float() * (1 + 0.1 * normal(64, dtype=torch.float32, seed=5))
    with pytest.raises(AssertionError, match="elements wrong"):
        kg.assert_matches(lambda x: scale(x, other, 1.0), by_weight, {"x": normal(8, 64)})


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
