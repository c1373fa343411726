"""The PTX instructions that compute on registers. A register is an array of uint64."""

from functools import partial
from typing import Final

import ml_dtypes
import numpy as np

from kernelgauge.engines.core import numerics
from kernelgauge.engines.core.numerics import BF16, F16, F32, F64, SIGNED, UNSIGNED, bits, widen
from kernelgauge.engines.ttir.dtypes import FLOATS
from kernelgauge.engines.ttir.ops.floats import (
    FUNCTIONS,
    PREDICATES,
    fused_multiply_add,
    in_double,
    reciprocal_root,
    rounded,
)
from kernelgauge.engines.ttir.ops.integers import divide, multiply_high
from kernelgauge.engines.ttir.ops.libdevice import permute_bytes
from kernelgauge.engines.ttir.ops.table import Function

_E2M1: Final = np.dtype(ml_dtypes.float4_e2m1fn)
TYPES: Final[dict[str, np.dtype]] = {
    **{f"{letter}{8 * size}": dtype for size, dtype in UNSIGNED.items() for letter in "bu"},
    **{f"s{8 * size}": dtype for size, dtype in SIGNED.items()},
    "f16": F16,
    "bf16": BF16,
    "f32": F32,
    "tf32": F32,
    "f64": F64,
    "pred": numerics.BOOL,
    "e4m3": FLOATS["f8E4M3FN"],
    "e5m2": FLOATS["f8E5M2"],
    "e2m1": _E2M1,
}
_RELATIONS: Final = "eq gt ge lt le ne num equ gtu geu ltu leu neu nan"
_COMPARISONS: Final = dict(zip(_RELATIONS.split(), PREDICATES[1:-1], strict=True)) | {
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
_FLOAT: Final[dict[str, Function]] = {
    **{name: FUNCTIONS[f"arith.{name}f"] for name in ("add", "sub", "mul", "div")},
    **{name: in_double(getattr(np, name)) for name in ("sin", "cos", "tanh")},
    "abs": np.abs,
    "copysign": lambda sign, x: np.copysign(x, sign),
    "ex2": np.exp2,
    "lg2": np.log2,
    "max": np.fmax,
    "min": np.fmin,
    "neg": np.negative,
    "rcp": np.reciprocal,
    "rsqrt": reciprocal_root,
    "sqrt": np.sqrt,
}


def _funnel_shift(
    low: np.ndarray, high: np.ndarray, by: np.ndarray, *, left: bool, wraps: bool
) -> np.ndarray:
    both, by = write(bits(high)) << 32 | write(bits(low)), by & 31 if wraps else np.minimum(by, 32)
    return (both << by >> 32 if left else both >> by).astype(low.dtype)


_INTEGER: Final[dict[str, Function]] = {
    **{
        f"shf.{side}.{mode}": partial(_funnel_shift, left=side == "l", wraps=mode == "wrap")
        for side in "lr"
        for mode in ("wrap", "clamp")
    },
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "div": divide,
    "mad.lo": lambda a, b, c: a * b + c,
    "max": np.maximum,
    "min": np.minimum,
    "mul.hi": multiply_high,
    "mul.lo": np.multiply,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "popc": lambda x: np.bitwise_count(bits(x)),
    "prmt": partial(permute_bytes, signs=True),
    "rem": np.fmod,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
_TO_WHOLE: Final = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_FLOAT_OPTIONS: Final = frozenset({"rn", "ftz", "approx", "full", "sat"})


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind not in "iub"


def read(register: np.ndarray, dtype: np.dtype) -> np.ndarray:
    low = register.astype(UNSIGNED[dtype.itemsize])
    return (low & 0xF if dtype == _E2M1 else low).view(dtype)


def write(x: np.ndarray) -> np.ndarray:
    return (x if x.dtype.kind == "i" else bits(x)).astype(np.uint64)


def _width(dtype: np.dtype) -> int:
    return 4 if dtype == _E2M1 else 8 * dtype.itemsize


def _unchanged(*xs: np.ndarray) -> np.ndarray:
    return xs[0]


def _flushed(x: np.ndarray) -> np.ndarray:
    if not is_float(x.dtype):
        return x
    return np.where(np.abs(widen(x)) < float(ml_dtypes.finfo(x.dtype).tiny), x * x.dtype.type(0), x)


def _pair(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    return write(bits(high)) << _width(low.dtype) | write(bits(low))


def _lookup_logic(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
    result = np.zeros(1, a.dtype)
    for row in range(8):
        term = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        result = result | term * (table >> row & 1)
    return result


def _comparison(relation: str, dtype: np.dtype) -> Function:
    compare = _COMPARISONS[relation]
    return (lambda a, b: compare(widen(a), widen(b))) if is_float(dtype) else compare


def _arithmetic(name: str, options: list[str], dtype: np.dtype) -> Function | None:
    if not is_float(dtype):
        return _lookup_logic if name == "lop3" else _INTEGER.get(".".join([name, *options]))
    if not _FLOAT_OPTIONS.issuperset(options) or name not in (*_FLOAT, "fma", "mad"):
        return None
    function = rounded(_FLOAT[name], dtype) if name in _FLOAT else fused_multiply_add
    clamp = rounded(lambda x: np.fmin(np.fmax(x, 0), 1), dtype) if "sat" in options else _unchanged
    flush = _flushed if "ftz" in options else _unchanged
    return lambda *xs: flush(clamp(function(*map(flush, xs))))


def _conversion(options: list[str], target: str, source: np.dtype) -> Function | None:
    dtype, chosen = TYPES[target], set(options)
    whole = next((_TO_WHOLE[option] for option in options if option in _TO_WHOLE), None)
    if target == "tf32":
        half = {"rna": 0x1000, "rz": 0}.get(".".join(options))
        if half is None:
            return None
        return lambda x: np.where(np.isnan(x), x, (bits(x) + half & 0xFFFFE000).view(F32))
    if not is_float(source):
        if is_float(dtype):
            return partial(numerics.integer_to_float, dtype=dtype) if chosen == {"rn"} else None
        return None if chosen else lambda x: x.astype(dtype)
    flush = _flushed if "ftz" in chosen else _unchanged
    if not is_float(dtype):
        return whole and (lambda x: numerics.float_to_integer(whole(widen(flush(x))), dtype))
    if whole:
        return rounded(whole, dtype) if len(chosen) == 1 else None
    if not chosen <= {"rn", "rz", "ftz", "satfinite"}:
        return None
    limit = float(ml_dtypes.finfo(dtype).max) if "satfinite" in chosen else np.inf
    narrow = numerics.round_toward_zero if "rz" in chosen else numerics.round_to
    return lambda x: narrow(widen(flush(x)).clip(-limit, limit), dtype)


def instruction(opcode: str) -> tuple[Function, np.dtype] | None:
    """What an opcode computes from registers, and the type of its constants. None if unknown."""
    name, *options = opcode.split(".")
    spelled = [options.pop() for _ in range(min(len(options), 2 if name == "cvt" else 1))][::-1]
    types = [name.removesuffix("x2") for name in spelled]
    if not types or not all(name in TYPES for name in types):
        return None
    dtype = TYPES[types[-1]]
    function: Function | None
    if name == "mov":
        function = _unchanged
    elif name == "selp":
        return lambda a, b, chosen: np.where(chosen != 0, a, b), dtype
    elif name == "setp" and len(options) == 1 and options[0] in _COMPARISONS:
        function = _comparison(options[0], dtype)
    elif name == "cvt":
        function = _conversion(options, types[0], dtype)
    else:
        function = _arithmetic(name, options, dtype)
    if function is None or (name == "setp" and spelled != types):
        return None

    def single(*registers: np.ndarray) -> np.ndarray:
        return function(*(read(register, dtype) for register in registers))

    if spelled[-1].endswith("x2"):
        return lambda *xs: _pair(single(*(x >> _width(dtype) for x in xs)), single(*xs)), dtype
    if spelled[0].endswith("x2"):
        return lambda high, low: _pair(single(high), single(low)), dtype
    return lambda *xs: write(single(*xs)), dtype
