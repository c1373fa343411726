"""Floating-point arithmetic, comparisons and casts. Every result is rounded to its own type."""

from collections.abc import Callable
from typing import Final

import numpy as np

from kernelgauge.engines.core import numerics
from kernelgauge.engines.core.numerics import BOOL, F32, F64, UNSIGNED, bits, round_to, widen
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.ops.integers import as_signed
from kernelgauge.engines.ttir.ops.table import (
    Function,
    builds,
    is_for_amd,
    operand_dtype,
    result_dtype,
)


def in_double(function: Function) -> Function:
    """Compute in float64 and round once, to the type of the first operand."""
    return lambda *xs: function(*(x.astype(F64) for x in xs)).astype(xs[0].dtype)


def special(name: str) -> Function:
    """A function of scipy's, imported on first use: that takes longer than most launches."""

    def call(*xs: np.ndarray) -> np.ndarray:
        import scipy.special

        return getattr(scipy.special, name)(*xs)

    return in_double(call)


def sum_with_error(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rounded sum, and exactly what rounding lost (Knuth's two-sum)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _sum_rounded_to_odd(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    total, error = sum_with_error(a, b)
    inexact = np.abs(error) > 0
    overshot = inexact & (np.signbit(error) != np.signbit(total))
    return ((bits(total) - overshot) | inexact).view(F64)


def _halves(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def fused_multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`a * b + c`, rounded once."""
    if a.dtype != F64:
        product = np.multiply(widen(a), widen(b), dtype=F64)  # exact
        return round_to(_sum_rounded_to_odd(product, widen(c).astype(F64)), a.dtype)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, error = sum_with_error(product, c)
    rest = _sum_rounded_to_odd(error, lost)
    return np.where(np.abs(rest) > 0, total + rest, total)


def reciprocal_root(x: np.ndarray) -> np.ndarray:
    return (1 / np.sqrt(x, dtype=F64)).astype(x.dtype)


def round_half_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compute it as the PTX does, from a rounded quotient, so it is inexact for a large one."""
    return np.where(np.isinf(b), a, fused_multiply_add(-np.trunc(a / b), b, a))


FLUSHING: Final = frozenset({"ceil", "exp2", "floor", "rsqrt", "sqrt"})
"""The float32 functions whose instructions take a subnormal for zero, and give none."""

_UNLIKE_ON_AMD: Final[dict[str, Function]] = {
    "arith.remf": np.fmod,  # AMD's remainder is exact.
    "math.ceil": np.ceil,  # These two keep subnormals there.
    "math.floor": np.floor,
}

_LEAST_NORMAL: Final = np.finfo(F32).tiny


def flushing(function: Function) -> Function:
    def flushed(x: np.ndarray) -> np.ndarray:
        return x if x.min() >= _LEAST_NORMAL else x * (np.abs(x) >= _LEAST_NORMAL)

    if function is np.exp2:
        return lambda x: flushed(function(x))
    return lambda x: flushed(function(flushed(x)))


FUNCTIONS: Final[dict[str, Function]] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": _remainder,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "math.ceil": np.ceil,
    "math.cos": np.cos,
    "math.erf": special("erf"),
    "math.exp": np.exp,
    "math.exp2": np.exp2,
    "math.floor": np.floor,
    "math.log": np.log,
    "math.log2": np.log2,
    "math.rsqrt": reciprocal_root,
    "math.sin": np.sin,
    "math.sqrt": np.sqrt,
    "math.tanh": np.tanh,
    "tt.approx_divf": np.divide,
    "tt.precise_divf": np.divide,
    "tt.precise_sqrt": np.sqrt,
}

PREDICATES: Final[tuple[Callable[[np.ndarray, np.ndarray], np.ndarray], ...]] = (
    lambda a, b: (a < b) & False,
    np.equal,
    np.greater,
    np.greater_equal,
    np.less,
    np.less_equal,
    lambda a, b: (a < b) | (a > b),
    lambda a, b: (a == a) & (b == b),
    lambda a, b: ~((a < b) | (a > b)),
    lambda a, b: ~(a <= b),
    lambda a, b: ~(a < b),
    lambda a, b: ~(a >= b),
    lambda a, b: ~(a > b),
    np.not_equal,
    lambda a, b: (a != a) | (b != b),
    lambda a, b: (a < b) | True,
)
_TOWARD_ZERO: Final = 0  # of Triton's RoundingMode


def rounded(function: Function, dtype: np.dtype) -> Function:
    """`function` for operands of `dtype`. Going through float32 rounds +, -, * and / correctly."""
    if dtype in (F32, F64):
        return function
    return lambda *xs: round_to(function(*map(widen, xs)), dtype)


@builds(*FUNCTIONS)
def _arithmetic(op: Operation) -> Function:
    function, dtype = FUNCTIONS[op.name], result_dtype(op)
    if is_for_amd(op) and op.name in _UNLIKE_ON_AMD:
        return rounded(_UNLIKE_ON_AMD[op.name], dtype)
    if dtype == F32 and op.name.removeprefix("math.") in FLUSHING:
        return flushing(function)
    return rounded(function, dtype)


@builds("math.fma")
def _fma(op: Operation) -> Function:
    return fused_multiply_add


@builds("arith.negf", "math.absf")
def _change_sign(op: Operation) -> Function:
    dtype = result_dtype(op)
    sign = 1 << 8 * dtype.itemsize - 1
    if op.name == "arith.negf":
        return lambda x: (bits(x) ^ sign).view(dtype)
    return lambda x: (bits(x) & sign - 1).view(dtype)


@builds("tt.clampf")
def _clamp(op: Operation) -> Function:
    raise_to, cut_to = (
        (np.maximum, np.minimum) if op.attributes["propagateNan"] else (np.fmax, np.fmin)
    )
    return rounded(lambda x, low, high: cut_to(raise_to(x, low), high), result_dtype(op))


@builds("arith.cmpf")
def _compare(op: Operation) -> Function:
    compare = PREDICATES[op.attributes["predicate"]]
    if operand_dtype(op) in (F32, F64):
        return compare
    return lambda a, b: compare(widen(a), widen(b))


@builds("arith.extf", "arith.truncf", "tt.fp_to_fp")
def _convert(op: Operation) -> Function:
    dtype = result_dtype(op)
    if op.attributes.get("rounding") == _TOWARD_ZERO:
        return lambda x: numerics.round_toward_zero(x, dtype)
    return lambda x: round_to(x, dtype)


@builds("arith.sitofp", "arith.uitofp")
def _from_integer(op: Operation) -> Function:
    dtype = result_dtype(op)
    read = as_signed if op.name == "arith.sitofp" else bits
    return lambda x: numerics.integer_to_float(read(x), dtype)


@builds("arith.fptosi", "arith.fptoui")
def _to_integer(op: Operation) -> Function:
    dtype = result_dtype(op)
    if dtype == BOOL:
        return lambda x: np.abs(widen(x)) >= 1
    # A GPU has no 8-bit registers: it converts to 16 bits and keeps the low byte.
    size = max(dtype.itemsize, 2)
    held = (numerics.SIGNED if op.name == "arith.fptosi" else UNSIGNED)[size]
    return lambda x: numerics.float_to_integer(x, held).astype(dtype, copy=False)
