"""NVIDIA's libdevice, and AMD's functions by the names that they have in it.

Transcendental functions are computed in float64 and rounded once.
"""

import re
from typing import Final

import numpy as np

from kernelgauge.engines.core.numerics import F32, F64, SIGNED, UNSIGNED, bits, float_to_integer
from kernelgauge.engines.ttir.ir import Operation, markers
from kernelgauge.engines.ttir.ops.floats import (
    FLUSHING,
    flushing,
    fused_multiply_add,
    in_double,
    reciprocal_root,
    round_half_away,
    special,
    sum_with_error,
)
from kernelgauge.engines.ttir.ops.integers import multiply_high
from kernelgauge.engines.ttir.ops.table import Function, builds, is_for_amd, result_dtype
from kernelgauge.model.errors import Unsupported

_TO_WHOLE: Final[dict[str, Function]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rd": np.floor,
    "ru": np.ceil,
}


def _norm(*xs: np.ndarray) -> np.ndarray:
    return np.hypot.reduce(np.broadcast_arrays(*xs))


def _sinpi(x: np.ndarray) -> np.ndarray:
    whole = np.rint(x)
    return np.sin(np.pi * (x - whole)) * (1 - 2 * (whole % 2))


def _remainder(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    rest = np.fmod(x, 2 * y)  # exact, and keeps the parity of the quotient
    return np.where(np.isinf(y), rest, rest - np.rint(rest / y) * y)


def _logb(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log(np.abs(x)))


def _ilogb(x: np.ndarray) -> np.ndarray:
    return float_to_integer(np.where(np.isnan(x), -np.inf, _logb(x)), SIGNED[4])


def _leading_zeros(x: np.ndarray) -> np.ndarray:
    filled = bits(x)
    for level in range((8 * x.itemsize).bit_length() - 1):
        filled = filled | filled >> (1 << level)
    return np.bitwise_count(~filled)


def _reverse_bits(x: np.ndarray) -> np.ndarray:
    digits = np.unpackbits(np.ascontiguousarray(x)[..., None].view(np.uint8), axis=-1)
    return np.packbits(digits[..., ::-1], axis=-1).view(x.dtype)[..., 0]


def permute_bytes(
    a: np.ndarray, b: np.ndarray, selector: np.ndarray, signs: bool = False
) -> np.ndarray:
    """Pick four of the eight bytes. With `signs`, a nibble's top bit repeats the byte's sign."""
    pool = bits(b).astype(np.uint64) << 32 | bits(a)
    result = np.zeros(1, np.uint64)
    for at in range(4):
        nibble = bits(selector) >> 4 * at
        byte = pool >> 8 * (nibble & 7) & 0xFF
        if signs:
            byte = np.where(nibble & 8, (byte >> 7) * 0xFF, byte)
        result = result | byte << 8 * at
    return result.astype(np.uint32)


_NUMPY: Final = (
    "acos acosh asin asinh atan atan2 atanh cbrt cos cosh exp exp2 expm1 hypot "
    "log log10 log1p log2 pow sin sinh tan tanh"
)
_EXACT: Final = "ceil copysign fabs floor fmod ldexp nextafter rint sqrt trunc"
_SCIPY: Final = "erf erfc erfcinv erfcx erfinv j0 j1 y0 y1"
_RENAMED_IN_SCIPY: Final = {
    "cyl_bessel_i0": "i0",
    "cyl_bessel_i1": "i1",
    "lgamma": "gammaln",
    "normcdf": "ndtr",
    "normcdfinv": "ndtri",
    "tgamma": "gamma",
}
# By the float64 function's name; the float32 one has an "f" after it.
_FLOAT: Final[dict[str, Function]] = {
    **{name: in_double(getattr(np, name)) for name in _NUMPY.split()},
    **{name: special(name) for name in _SCIPY.split()},
    **{name: special(theirs) for name, theirs in _RENAMED_IN_SCIPY.items()},
    **{name: getattr(np, name) for name in _EXACT.split()},
    "jn": lambda n, x: special("jv")(n.astype(F64), x),
    "yn": lambda n, x: special("yv")(n.astype(F64), x),
    "cospi": in_double(lambda x: _sinpi(0.5 - np.abs(np.fmod(x, 2)))),
    "sinpi": in_double(_sinpi),
    "exp10": in_double(lambda x: 10**x),
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "fdivide": np.divide,
    "finite": np.isfinite,
    "fma": fused_multiply_add,
    "ilogb": _ilogb,
    "isinf": np.isinf,
    "isnan": np.isnan,
    "llrint": lambda x: float_to_integer(np.rint(x), SIGNED[8]),
    "llround": lambda x: float_to_integer(round_half_away(x), SIGNED[8]),
    "logb": _logb,
    "nearbyint": np.rint,
    "norm3d": in_double(_norm),
    "norm4d": in_double(_norm),
    "powi": in_double(np.power),
    "rcbrt": in_double(lambda x: 1 / np.cbrt(x)),
    "remainder": in_double(_remainder),
    "rhypot": in_double(lambda *xs: 1 / _norm(*xs)),
    "rnorm3d": in_double(lambda *xs: 1 / _norm(*xs)),
    "rnorm4d": in_double(lambda *xs: 1 / _norm(*xs)),
    "round": round_half_away,
    "rsqrt": reciprocal_root,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "scalbn": np.ldexp,
    "signbit": np.signbit,
}
_OTHER: Final[dict[str, Function]] = {
    "isfinited": np.isfinite,
    "isinfd": np.isinf,
    "isnand": np.isnan,
    "signbitd": np.signbit,
    "frsqrt_rn": reciprocal_root,
    "fma_rn": fused_multiply_add,
    "fmaf_rn": fused_multiply_add,
    **dict.fromkeys(("abs", "llabs"), np.abs),
    **dict.fromkeys(("brev", "brevll"), _reverse_bits),
    **dict.fromkeys(("clz", "clzll"), _leading_zeros),
    **dict.fromkeys(("ffs", "ffsll"), lambda x: np.bitwise_count(bits(x ^ x - 1)) * (x != 0)),
    **dict.fromkeys(("popc", "popcll"), lambda x: np.bitwise_count(bits(x))),
    **dict.fromkeys(("mulhi", "mul64hi"), multiply_high),
    **dict.fromkeys(("umulhi", "umul64hi"), lambda a, b: multiply_high(bits(a), bits(b))),
    "byte_perm": permute_bytes,
    "hadd": lambda a, b: a.astype(np.int64) + b >> 1,
    "rhadd": lambda a, b: a.astype(np.int64) + b + 1 >> 1,
    "uhadd": lambda a, b: bits(a).astype(np.int64) + bits(b) >> 1,
    "urhadd": lambda a, b: bits(a).astype(np.int64) + bits(b) + 1 >> 1,
    "mul24": lambda a, b: (a << 8 >> 8) * (b << 8 >> 8),
    "umul24": lambda a, b: (a & 0xFFFFFF) * (b & 0xFFFFFF),
    "sad": lambda a, b, c: np.abs(a.astype(np.int64) - b) + c,
    "usad": lambda a, b, c: np.abs(bits(a).astype(np.int64) - bits(b)) + c,
    "double2hiint": lambda x: bits(x) >> 32,
    "double2loint": bits,
    "hiloint2double": lambda high, low: (high.astype(np.int64) << 32 | bits(low)).view(F64),
}
_AMD_SYMBOL: Final = re.compile(r"__(?:ocml|ockl)_(\w+)_[fui](?:16|32|64)|__triton_hip_(\w+)")
_RENAMED_BY_AMD: Final = {
    "i0": "cyl_bessel_i0",
    "i1": "cyl_bessel_i1",
    "iabs": "abs",
    "isfinite": "finite",
    "popcount": "popc",
    "pown": "powi",
}
_BASIC: Final[dict[str, Function]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}


def _directed(
    exact: np.ndarray, dtype: np.dtype, mode: str, error: np.ndarray | int = 0
) -> np.ndarray:
    """Round `exact + error` down, up or toward zero. `exact` is wider than `dtype`."""
    nearest = exact.astype(dtype)
    missing = np.where(nearest == exact, error, exact - nearest)
    if mode == "rz":
        return np.where(missing * np.sign(exact) < 0, np.nextafter(nearest, 0), nearest)
    side = 1 if mode == "ru" else -1
    return np.where(missing * side > 0, np.nextafter(nearest, side * np.inf), nearest)


def _with_mode(name: str, mode: str, dtype: np.dtype) -> Function | None:
    """The functions whose name ends in a rounding mode."""
    if re.fullmatch(r"(float|double)2u?(int|ll)", name):
        held = (UNSIGNED if "2u" in name else SIGNED)[dtype.itemsize]
        return lambda x: float_to_integer(_TO_WHOLE[mode](x), held)
    if re.fullmatch(r"(u?int|u?ll|double)2(float|double)", name):
        read: Function = bits if name.startswith("u") else np.asarray
        if mode == "rn":
            return read
        return lambda x: _directed(read(x).astype(np.longdouble), dtype, mode)
    basic = _BASIC.get(name[1:])
    if basic is None or mode == "rn":
        return basic
    if dtype != F32:
        return None
    if basic in (np.add, np.subtract):

        def add(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            total, error = sum_with_error(a.astype(F64), (b if basic is np.add else -b).astype(F64))
            return _directed(total, F32, mode, error)

        return add
    return lambda *xs: _directed(basic(*(x.astype(F64) for x in xs)), F32, mode)


def _find(name: str, dtype: np.dtype) -> Function | None:
    if name in _OTHER:
        return _OTHER[name]
    if "_as_" in name:
        return lambda x: x.view(dtype)
    if name[-3:-2] == "_" and name[-2:] in _TO_WHOLE:
        return _with_mode(name[:-3], name[-2:], dtype)
    name = name.removeprefix("fast_")
    return _FLOAT.get(name) or _FLOAT.get(name.removesuffix("f"))


@builds("tt.extern_elementwise")
def _external(op: Operation) -> Function:
    symbol, dtype = op.attributes["symbol"], result_dtype(op)
    if symbol in (markers.FLOAT_MAXIMUM, markers.FLOAT_MINIMUM):
        return lambda x: x
    function = None
    if is_for_amd(op):
        if match := _AMD_SYMBOL.fullmatch(symbol):
            name = match[1] or match[2]
            function = _find(_RENAMED_BY_AMD.get(name, name), dtype)
    elif symbol.startswith("__nv_"):
        function = _find(symbol.removeprefix("__nv_"), dtype)
    if function is None:
        raise Unsupported(f"the external function {symbol} is not modelled")
    if dtype == F32 and symbol.removeprefix("__nv_").removesuffix("f") in FLUSHING:
        function = flushing(function)
    return lambda *xs: function(*xs).astype(dtype, copy=False)
