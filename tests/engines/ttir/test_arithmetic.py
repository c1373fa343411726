"""Each elementwise operation against torch or exact arithmetic, on seeded random bit patterns."""

import math
import operator
from fractions import Fraction

import pytest
import torch
from emulated import apply, assert_same_bits, flushed, samples

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("arith.addf", torch.add),
        ("arith.subf", torch.sub),
        ("arith.mulf", torch.mul),
        ("arith.divf", torch.div),
        ("tt.precise_divf", torch.div),
    ],
)
def test_ieee_arithmetic_is_bit_exact(name, function, dtype):
    a, b = samples(dtype, 1), samples(dtype, 2)
    assert_same_bits(apply(name, a, b), function(a, b))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("arith.maximumf", torch.maximum),
        ("arith.minimumf", torch.minimum),
        ("arith.maxnumf", lambda a, b: a.where(b.isnan() | (a > b), b)),
        ("arith.minnumf", lambda a, b: a.where(b.isnan() | (a < b), b)),
    ],
)
def test_extremes_treat_nan_as_named(name, function, dtype):
    a, b = samples(dtype, 1), samples(dtype, 2)
    assert_same_bits(apply(name, a, b) + 0, function(a, b) + 0)  # the sign of a zero is open


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("arith.negf", torch.neg),
        ("math.absf", torch.abs),
        ("math.floor", torch.floor),
        ("math.ceil", torch.ceil),
    ],
)
def test_exact_functions(name, function, dtype):
    x = samples(dtype, 3)
    assert_same_bits(
        apply(name, x), function(flushed(x) if function in (torch.floor, torch.ceil) else x)
    )


@pytest.mark.parametrize("name", ["math.sqrt", "tt.precise_sqrt"])
def test_square_root_is_correctly_rounded(name):
    x = samples(torch.float32, 3)
    assert_same_bits(
        apply(name, x), (x if "precise" in name else flushed(x)).double().sqrt().float()
    )


def test_remainder_is_a_division_a_truncation_and_a_fused_product():
    a, b = torch.tensor([7.5, -7.5, 7.5, 1e9]), torch.tensor([2, 2, -2, 6.2831855])
    assert apply("arith.remf", a, b).tolist() == pytest.approx([1.5, -1.5, 1.5, -33.5], abs=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["exp", "exp2", "log", "log2", "sin", "cos", "erf", "rsqrt"])
def test_transcendentals_are_within_four_ulps(name, dtype):
    x, info = samples(dtype, 4), torch.finfo(dtype)
    expected = getattr(torch, name)((flushed(x) if name == "rsqrt" else x).double()).to(dtype)
    actual = apply(f"math.{name}", x)
    torch.testing.assert_close(actual, expected, rtol=4 * info.eps, atol=info.tiny, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_fma_rounds_once(dtype):
    random = torch.Generator().manual_seed(0)
    a, b, c = torch.randn(3, 1024, generator=random, dtype=torch.float64).to(dtype)
    c[:512] = -(a * b)[:512]
    actual = apply("math.fma", a, b, c)
    assert actual[:512].count_nonzero() > 400
    sides = (actual.nextafter(actual + side) for side in (-math.inf, math.inf))
    for x, y, z, *near in zip(
        *(tensor.tolist() for tensor in (a, b, c, actual, *sides)), strict=True
    ):
        errors = [abs(Fraction(x) * Fraction(y) + Fraction(z) - Fraction(value)) for value in near]
        assert errors[0] == min(errors)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_comparisons(dtype):
    a, b = samples(dtype, 1), samples(dtype, 2)
    unordered = a.isnan() | b.isnan()
    ordered = [a == b, a > b, a >= b, a < b, a <= b, (a != b) & ~unordered]
    never = torch.zeros_like(unordered)
    table = [
        never,
        *ordered,
        ~unordered,
        *(result | unordered for result in ordered),
        unordered,
        ~never,
    ]
    for predicate, expected in enumerate(table):
        actual = apply("arith.cmpf", a, b, attributes=f"predicate = {predicate}", dtype=torch.bool)
        assert actual.equal(expected), predicate


def test_clamp_keeps_nan_only_on_request():
    x = samples(torch.float32, 1)
    low, high = torch.full_like(x, -1), torch.full_like(x, 2)
    kept = apply("tt.clampf", x, low, high, attributes="propagateNan = 65535")
    assert_same_bits(kept, x.clamp(-1, 2))
    dropped = apply("tt.clampf", x, low, high, attributes="propagateNan = 0")
    assert_same_bits(dropped, x.clamp(-1, 2).nan_to_num(-1))


def wrapped(values, dtype):
    half = 1 << 8 * dtype.itemsize - 1
    return torch.tensor([(value + half) % (2 * half) - half for value in values], dtype=dtype)


def truncated(a, b):
    return math.trunc(Fraction(a, b))


SIGNED = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": truncated,
    "remsi": lambda a, b: a - truncated(a, b) * b,
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda a, b: -(-a // b),
    "maxsi": max,
    "minsi": min,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "shrsi": operator.rshift,
}
UNSIGNED = {
    "divui": operator.floordiv,
    "remui": operator.mod,
    "maxui": max,
    "minui": min,
    "shrui": operator.rshift,
}


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("name", SIGNED | UNSIGNED)
def test_integer_arithmetic_wraps(name, dtype):
    width = 8 * dtype.itemsize
    a, b = samples(dtype, 1, 1024), samples(dtype, 2, 1024)
    b = b % (width + 8) if name.startswith("sh") else b.where(b != 0, 3)
    read = (lambda x: x) if name in SIGNED else (lambda x: x % (1 << width))
    exact = map((SIGNED | UNSIGNED)[name], map(read, a.tolist()), map(read, b.tolist()))
    assert apply(f"arith.{name}", a, b).equal(wrapped(exact, dtype))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_high_product_and_absolute_value(dtype):
    a, b, whole = samples(dtype, 1), samples(dtype, 2), 1 << 8 * dtype.itemsize
    exact = (
        (x % whole) * (y % whole) // whole for x, y in zip(a.tolist(), b.tolist(), strict=True)
    )
    assert apply("tt.mulhiui", a, b).equal(wrapped(exact, dtype))
    assert apply("math.absi", a).equal(a.abs())


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_comparisons(dtype):
    a, b = samples(dtype, 1), samples(dtype, 2)
    x, y = a ^ torch.iinfo(dtype).min, b ^ torch.iinfo(dtype).min  # ordered as unsigned
    table = [a == b, a != b, a < b, a <= b, a > b, a >= b, x < y, x <= y, x > y, x >= y]
    for predicate, expected in enumerate(table):
        actual = apply("arith.cmpi", a, b, attributes=f"predicate = {predicate}", dtype=torch.bool)
        assert actual.equal(expected), predicate


def test_a_division_that_overflows_wraps():
    a, b = torch.tensor([-(2**63), 7]), torch.tensor([-1, -1])
    assert apply("arith.divsi", a, b).tolist() == [-(2**63), -7]
    assert apply("arith.remsi", a, b).tolist() == [0, 0]


def test_one_bit_integers_wrap_too():
    a, b = samples(torch.bool, 1), samples(torch.bool, 2)
    assert apply("arith.addi", a, b).equal(a ^ b)
    assert apply("arith.maxui", a, b).equal(a | b)
    assert apply("arith.maxsi", a, b).equal(a & b)
    assert apply("arith.extsi", a, dtype=torch.int32).equal(-a.int())
    assert apply("arith.extui", a, dtype=torch.int32).equal(a.int())


def test_select():
    which, a, b = samples(torch.bool, 0), samples(torch.bfloat16, 1), samples(torch.bfloat16, 2)
    assert_same_bits(apply("arith.select", which, a, b, dtype=a.dtype), a.where(which, b))
