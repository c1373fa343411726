"""Float instructions, against NumPy, ml_dtypes, SciPy and exact fractions."""

import itertools
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from ptx_instructions import run_instruction, run_lines
from scipy import special

from kernelgauge.engines.core.numerics import bits
from kernelgauge.engines.core.records import UNWRITTEN

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
BYTES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
DIRECTIONS = ["rn", "rz", "rm", "rp"]
COUNT = 256
PI = "3.14159265358979323846264338"

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def floats(type_, seed):
    """Values of ordinary and of any size, after all pairs of edges if the seeds are 0 and 1."""
    dtype, rng = np.dtype(DTYPES[type_]), np.random.default_rng(seed)
    info = ml_dtypes.finfo(dtype)
    values = rng.standard_normal(COUNT).astype(dtype)
    values[::4] = np.frombuffer(rng.bytes(COUNT // 4 * dtype.itemsize), dtype)
    edges = [0.0, -0.0, 1, -1.5, info.max, info.smallest_subnormal, -np.inf, np.inf, np.nan]
    values[:81] = [pair[seed % 2] for pair in itertools.product(edges, edges)]
    return values


def every(dtype):
    size = np.dtype(dtype).itemsize
    patterns = np.arange(1 << 8 * size)
    return np.where(patterns == UNWRITTEN, 0, patterns).astype(f"u{size}").view(dtype)


def assert_same(found, wanted):
    wanted = np.asarray(wanted).astype(found.dtype)
    is_same = (bits(found) == bits(wanted)) | (np.isnan(found) & np.isnan(wanted))
    assert is_same.all(), (found[~is_same][:4], wanted[~is_same][:4], np.flatnonzero(~is_same)[:4])


def rounded(value, type_, direction):
    """A fraction that is not zero, rounded by the definition."""
    info, size = ml_dtypes.finfo(DTYPES[type_]), abs(value)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    is_outwards = direction == ("rp" if value > 0 else "rm")
    steps = (
        round(size / step)
        if direction == "rn"
        else -(-size // step)
        if is_outwards
        else size // step
    )
    if steps * step <= Fraction(float(info.max)):
        size = float(steps * step)
    else:
        size = np.inf if direction == "rn" or is_outwards else float(info.max)
    return size if value > 0 else -size


def check_rounding(mnemonic, type_, direction, function, *sources):
    found = run_instruction(mnemonic, DTYPES[type_], *sources)
    rows = [
        source.tolist() if source.dtype.kind in "iu" else source.astype(float) for source in sources
    ]
    checked = 0
    for result, *values in zip(found.astype(float), *rows, strict=True):
        if all(abs(value) < np.inf and value for value in values):
            if exact := function(*map(Fraction, values)):
                assert result == rounded(exact, type_, direction), (mnemonic, values)
                checked += 1
    assert checked > len(found) // 2


@pytest.mark.parametrize("type_", ["f32", "f64"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_arithmetic_rounds_in_each_direction(type_, direction):
    a, b, c = (floats(type_, seed) for seed in range(3))
    for name, function, sources in [
        ("add", operator.add, (a, b)),
        ("sub", operator.sub, (a, b)),
        ("mul", operator.mul, (a, b)),
        ("div", operator.truediv, (a, b)),
        ("rcp", lambda a: 1 / a, (a,)),
        ("fma", lambda a, b, c: a * b + c, (a, b, c)),
    ]:
        check_rounding(f"{name}.{direction}.{type_}", type_, direction, function, *sources)


@pytest.mark.parametrize("type_", DTYPES)
def test_arithmetic_on_edges(type_):
    a, b = floats(type_, 0), floats(type_, 1)
    x, y, dtype = a.astype(float), b.astype(float), DTYPES[type_]
    assert_same(run_instruction(f"add.{type_}", dtype, a, b), a + b)
    assert_same(run_instruction(f"mul.{type_}", dtype, a, b), a * b)
    assert_same(run_instruction(f"neg.{type_}", dtype, a), -x)
    assert_same(run_instruction(f"abs.{type_}", dtype, a), abs(x))
    are_zeros = (x == 0) & (y == 0)
    least = np.where(are_zeros, -(-x - y), np.where(np.isnan(x) | (y < x), y, x))
    most = np.where(are_zeros, x + y, np.where(np.isnan(x) | (y > x), y, x))
    assert_same(run_instruction(f"min.{type_}", dtype, a, b), least)
    assert_same(run_instruction(f"max.{type_}", dtype, a, b), most)
    if type_ != "f64":
        with_nan = np.where(np.isnan(x) | np.isnan(y), np.nan, most)
        assert_same(run_instruction(f"max.NaN.{type_}", dtype, a, b), with_nan)


@pytest.mark.parametrize("type_", ["f16", "bf16"])
def test_a_narrow_fma_rounds_once_alone_and_in_pairs(type_):
    a, b, c = (floats(type_, seed) for seed in range(3))
    # This product is a tie, which only the tiny addend breaks.
    a[-1], b[-1], c[-1] = 1.5, 1 + ml_dtypes.finfo(a.dtype).eps, -ml_dtypes.finfo(a.dtype).tiny
    check_rounding(f"fma.rn.{type_}", type_, "rn", lambda a, b, c: a * b + c, a, b, c)
    alone = run_instruction(f"fma.rn.{type_}", a.dtype, a, b, c)
    pairs = [x.view(np.uint32) for x in (a, b, c)]
    assert_same(run_instruction(f"fma.rn.{type_}x2", np.uint32, *pairs).view(a.dtype), alone)
    clamped = run_instruction(f"fma.rn.relu.{type_}x2", np.uint32, *pairs).view(a.dtype)
    assert_same(clamped, np.where(alone.astype(float) <= 0, 0, alone.astype(float)))


def test_flushing_and_saturation():
    a, b = floats("f32", 0), floats("f32", 1)

    def flushed(x):
        return np.where(abs(x) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), x), x)

    assert_same(run_instruction("mul.ftz.f32", np.float32, a, b), flushed(flushed(a) * flushed(b)))
    assert_same(run_instruction("sqrt.approx.ftz.f32", np.float32, a), np.sqrt(flushed(a)))
    assert_same(
        run_instruction("add.sat.f32", np.float32, a, b), np.nan_to_num(a + b).clip(0, 1) + 0
    )
    assert_same(run_instruction("copysign.f32", np.float32, a, b), np.copysign(b, a))
    huge = np.full(COUNT, 2.0**127, np.float32)
    assert not run_instruction("div.approx.f32", np.float32, huge, huge).any()
    assert run_instruction("div.full.f32", np.float32, huge, huge).all()


@pytest.mark.parametrize(
    ("name", "function"),
    {"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh}.items(),
)
def test_approximations(name, function):
    a = floats("f32", 0)
    assert_same(run_instruction(f"{name}.approx.f32", np.float32, a), function(a.astype(float)))


@pytest.mark.parametrize("type_", DTYPES)
def test_comparisons(type_):
    a, b = floats(type_, 0), floats(type_, 1)
    x, y = a.astype(float), b.astype(float)
    unordered = np.isnan(x) | np.isnan(y)
    cases = {"num": ~unordered, "nan": unordered}
    for name in ("lt", "le", "eq", "ne", "ge", "gt"):
        holds = getattr(operator, name)(x, y)
        cases |= {name: holds & ~unordered, f"{name}u": holds | unordered}
    for name, wanted in cases.items():
        lines = f"setp.{name}.{type_} p, a, b; selp.u32 r0, 1, 0, p;"
        assert (run_lines(lines, np.uint32, a, b) == wanted).all(), name
    if a.itemsize == 2:
        pairs = a.view(np.uint32), b.view(np.uint32)
        ones = run_instruction(f"set.lt.{type_}x2.{type_}x2", np.uint32, *pairs)
        assert_same(ones.view(a.dtype), x < y)
        lines = f"setp.lt.{type_}x2 p|q, a, b; selp.u32 r0_0, 1, 0, p; selp.u32 r0_1, 1, 0, q;"
        assert (run_lines(lines, (np.uint32, 2), *pairs).ravel() == (x < y)).all()
    else:
        lines = f"testp.finite.{type_} p, a; selp.u32 r0, 1, 0, p;"
        assert (run_lines(lines, np.uint32, a) == np.isfinite(a)).all()


@pytest.mark.parametrize("type_", ["f16", "bf16"])
def test_every_narrow_float_and_every_tie_between_two(type_):
    values = every(DTYPES[type_])
    wide = values.astype(np.float32)
    assert_same(run_instruction(f"cvt.f32.{type_}", np.float32, values), wide)
    ties = ((wide.astype(float) + np.roll(wide, 1)) / 2).astype(np.float32)
    for given in (wide, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, 2 * ties)):
        assert_same(run_instruction(f"cvt.rn.{type_}.f32", values.dtype, given), given)
    pairs = run_instruction(f"cvt.rn.{type_}x2.f32", np.uint32, wide[1::2], wide[::2])
    assert_same(pairs.view(values.dtype), values)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_conversions_round_in_each_direction(direction):
    rng = np.random.default_rng(0)
    whole = rng.integers(-(2**63), 2**63, COUNT) >> rng.integers(0, 60, COUNT)
    sources = {"f64": floats("f64", 0), "s64": whole, "u64": whole.view(np.uint64)}
    sources |= {"f32": floats("f32", 0), "s32": (whole >> 3).astype(np.int32)}
    for (source, values), result in itertools.product(sources.items(), DTYPES):
        if source[0] != "f" or values.itemsize > np.dtype(DTYPES[result]).itemsize:
            check_rounding(
                f"cvt.{direction}.{result}.{source}", result, direction, Fraction, values
            )


@pytest.mark.parametrize(
    ("direction", "function"),
    [("rn", np.rint), ("rz", np.trunc), ("rm", np.floor), ("rp", np.ceil)],
)
def test_conversions_to_whole_numbers(direction, function):
    a = floats("f32", 0) * 100
    a[-4:] = 0.5, 1.5, -2.5, 2**31
    assert_same(run_instruction(f"cvt.{direction}i.f32.f32", np.float32, a), function(a))
    for type_, dtype in {
        "s8": np.int8,
        "u16": np.uint16,
        "s32": np.int32,
        "u64": np.uint64,
    }.items():
        info = np.iinfo(dtype)
        of_nan = 2**63 if info.bits == 64 else 0
        wanted = [
            int(min(max(x, info.min), info.max)) if x == x else of_nan for x in function(a).tolist()
        ]
        assert run_instruction(f"cvt.{direction}i.{type_}.f32", dtype, a).tolist() == wanted


@pytest.mark.parametrize("type_", BYTES)
def test_8_bit_floats(type_):
    values = every(BYTES[type_])
    halves = run_instruction(f"cvt.rn.f16x2.{type_}x2", np.uint32, values.view(np.uint16))
    assert_same(halves.view(np.float16), values.astype(np.float32))
    given, largest = every(np.float16), float(ml_dtypes.finfo(values.dtype).max)
    wide = given.astype(np.float32)
    for source, operands in [("f16x2", [given.view(np.uint32)]), ("f32", [wide[1::2], wide[::2]])]:
        found = run_instruction(f"cvt.rn.satfinite.{type_}x2.{source}", np.uint16, *operands)
        assert_same(found.view(values.dtype), wide.clip(-largest, largest))


def test_tf32_rounds_ties_away_from_zero():
    a = np.resize(np.float32([1 + 2**-11, -1 - 2**-11, 1 + 2**-12, np.inf]), 32)
    wanted = np.resize([1 + 2**-10, -1 - 2**-10, 1, np.inf], 32)
    assert_same(run_instruction("cvt.rna.tf32.f32", np.float32, a), wanted)


def call(name, *arguments):
    dtype = arguments[0].dtype
    types = [f".param .b{8 * argument.itemsize}" for argument in arguments]
    names = "ab"[: len(arguments)]
    parameters = [f"{type_} in_{x}" for type_, x in zip(types, names, strict=True)]
    declaration = f".extern .func ({types[0]} result) __nv_{name}({', '.join(parameters)});\n"
    lines = "".join(
        f"{p}; st{t.replace(' ', '')} [in_{x}], {x};"
        for p, t, x in zip(parameters, types, names, strict=True)
    )
    lines += (
        f"{types[0]} out; call.uni (out), __nv_{name}, ({', '.join(f'in_{x}' for x in names)});"
    )
    lines += f"ld{types[0].replace(' ', '')} r0, [out];"
    return run_lines("{" + lines + "}", dtype, *arguments, declarations=declaration)


LIBDEVICE = {
    **{
        name: getattr(np, name)
        for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")
    },
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "cbrt")},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    **{
        name: getattr(special, name)
        for name in ("erf", "erfc", "erfcx", "erfinv", "erfcinv", "exp10")
    },
    "normcdf": special.ndtr,
    "normcdfinv": special.ndtri,
    "lgamma": special.gammaln,
    "tgamma": special.gamma,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "sinpi": lambda x: np.sin(np.longdouble(PI) * x).astype(float),
    "cospi": lambda x: np.cos(np.longdouble(PI) * x).astype(float),
}


def test_libdevice():
    x = np.random.default_rng(0).standard_normal(COUNT)
    x[:6] = 1e-30, 1e-8, 0.999, 0.3, 26.3, 30.1
    for name, function in LIBDEVICE.items():
        np.testing.assert_allclose(
            call(name, x), function(x), rtol=1e-12, atol=1e-300, err_msg=name
        )
        narrow = x.astype(np.float32)
        wanted = function(narrow.astype(float)).astype(np.float32)
        np.testing.assert_allclose(call(f"{name}f", narrow), wanted, rtol=2e-7, err_msg=name)
    sizes = np.abs(x).astype(np.float32)
    assert_same(call("frsqrt_rn", sizes), (sizes.astype(float) ** -0.5).astype(np.float32))
    np.testing.assert_allclose(call("atan2", x, x[::-1]), np.arctan2(x, x[::-1]), rtol=1e-15)
    np.testing.assert_allclose(call("powi", x, np.full(COUNT, 3, np.int32)), x**3, rtol=1e-15)


def test_the_fast_forms_of_libdevice_have_their_own_domains():
    x = np.random.default_rng(0).standard_normal(COUNT).astype(np.float32)
    twos = np.full_like(x, 2)
    for name in ("exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan"):
        np.testing.assert_allclose(call(f"fast_{name}f", x), LIBDEVICE[name](x), rtol=2e-6)
    np.testing.assert_allclose(call("powf", x, twos), x * x, rtol=1e-6)
    np.testing.assert_allclose(
        call("fast_powf", x, twos), np.where(x < 0, np.nan, x * x), rtol=2e-6
    )
