"""Integer arithmetic, which wraps."""

from typing import Final

import numpy as np

from kernelgauge.engines.core.numerics import BOOL, SIGNED, UNSIGNED, bits
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.ops.table import Function, builds, operand_dtype, result_dtype


def as_signed(x: np.ndarray) -> np.ndarray:
    """As a signed number, a true `i1` is -1."""
    return -x.astype(np.int8) if x.dtype == BOOL else x


def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Signed division that truncates. A zero divisor gives 0, which an audit then marks."""
    if not np.count_nonzero((a | b) < 0):
        return a // b
    return (a - np.fmod(a, b)) // b


def multiply_high(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The upper half of the product, signed or not as the operands are."""
    width = 8 * a.itemsize
    if width < 64:
        wide = (SIGNED if a.dtype.kind == "i" else UNSIGNED)[8]
        return (np.multiply(a, b, dtype=wide) >> width).astype(a.dtype)
    a_low, a_high, b_low, b_high = (
        bits(a) & 0xFFFFFFFF,
        bits(a) >> 32,
        bits(b) & 0xFFFFFFFF,
        bits(b) >> 32,
    )
    middle = a_high * b_low + (a_low * b_low >> 32)
    other = a_low * b_high + (middle & 0xFFFFFFFF)
    high = (a_high * b_high + (middle >> 32) + (other >> 32)).view(a.dtype)
    return high - (a < 0) * b - (b < 0) * a


_BITWISE: Final[dict[str, Function]] = {
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
}
_SIGNED: Final[dict[str, Function]] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": divide,
    "arith.remsi": np.fmod,
    "arith.floordivsi": np.floor_divide,
    "arith.ceildivsi": lambda a, b: a // b + (a % b != 0),
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "math.absi": np.abs,
}
_UNSIGNED: Final[dict[str, Function]] = {
    "arith.divui": np.floor_divide,
    "arith.remui": np.remainder,
    "arith.ceildivui": lambda a, b: a // b + (a % b != 0),
    "arith.maxui": np.maximum,
    "arith.minui": np.minimum,
    "arith.shrui": np.right_shift,
    "tt.mulhiui": multiply_high,
}
DIVISIONS: Final = frozenset(
    name for name in (*_SIGNED, *_UNSIGNED) if "div" in name or name.startswith("arith.rem")
)
_ORDERINGS: Final = (np.less, np.less_equal, np.greater, np.greater_equal)
_PREDICATES: Final = (np.equal, np.not_equal, *_ORDERINGS, *_ORDERINGS)
FIRST_UNSIGNED_PREDICATE: Final = 6


def _truncate(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (x & 1).astype(BOOL) if dtype == BOOL else x.astype(dtype)


def _both(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Bitwise and. A mask stays a row or a column if the other operand keeps all or nothing."""
    if a.shape != b.shape:
        for x, other in ((a, b), (b, a)):
            if (kept := np.count_nonzero(x)) in (0, x.size):
                return other if kept else x
    return a & b


@builds(*_BITWISE)
def _bitwise(op: Operation) -> Function:
    return _both if op.name == "arith.andi" and result_dtype(op) == BOOL else _BITWISE[op.name]


@builds(*_SIGNED)
def _signed(op: Operation) -> Function:
    function = _SIGNED[op.name]
    if result_dtype(op) == BOOL:
        return lambda *xs: _truncate(function(*map(as_signed, xs)), BOOL)
    return function


@builds(*_UNSIGNED)
def _unsigned(op: Operation) -> Function:
    function, dtype = _UNSIGNED[op.name], result_dtype(op)
    return lambda a, b: function(bits(a), bits(b)).view(dtype)


@builds("arith.cmpi")
def _compare(op: Operation) -> Function:
    predicate = op.attributes["predicate"]
    compare = _PREDICATES[predicate]
    if predicate >= FIRST_UNSIGNED_PREDICATE:
        return lambda a, b: compare(bits(a), bits(b))
    if operand_dtype(op) == BOOL:
        return lambda a, b: compare(as_signed(a), as_signed(b))
    return compare


@builds("arith.extsi")
def _sign_extend(op: Operation) -> Function:
    dtype = result_dtype(op)
    return lambda x: as_signed(x).astype(dtype)


@builds("arith.extui")
def _zero_extend(op: Operation) -> Function:
    dtype = result_dtype(op)
    return lambda x: bits(x).astype(dtype)


@builds("arith.trunci")
def _narrow(op: Operation) -> Function:
    dtype = result_dtype(op)
    return lambda x: _truncate(x, dtype)
