"""Element types, and conversions between them that round as the hardware does."""

from functools import cache, lru_cache
from typing import Final

import ml_dtypes
import numpy as np

BOOL: Final = np.dtype(np.bool_)
F16: Final = np.dtype(np.float16)
BF16: Final = np.dtype(ml_dtypes.bfloat16)
F32: Final = np.dtype(np.float32)
F64: Final = np.dtype(np.float64)
E4M3: Final = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: Final = np.dtype(ml_dtypes.float8_e5m2)
E4M3_FNUZ: Final = np.dtype(ml_dtypes.float8_e4m3fnuz)
E5M2_FNUZ: Final = np.dtype(ml_dtypes.float8_e5m2fnuz)
# These have no negative zero: its bits are their only NaN.
FNUZ: Final = (E4M3_FNUZ, E5M2_FNUZ)
SIGNED: Final[dict[int, np.dtype]] = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
UNSIGNED: Final[dict[int, np.dtype]] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

# Below this many elements one slow numpy call beats several fast ones.
_FEW: Final = 4096
_F16_INFINITY: Final = 0x7C00
_F16_OVERFLOW: Final = 65520.0  # the least that rounds to infinity
_F16_LEAST_NORMAL: Final = 2.0**-14
_F16_LEAST_ANCHOR: Final = 0x3F000000  # 13 binades higher, as the bits of a float32


def bits(x: np.ndarray) -> np.ndarray:
    """The same bytes, read as unsigned integers."""
    return x.view(UNSIGNED[x.itemsize])


@lru_cache(maxsize=1024)
def integer(value: int, dtype: np.dtype) -> np.ndarray:
    """A one-element array that holds the low bits of `value`."""
    if dtype == BOOL:
        return np.array([value & 1], BOOL)
    return np.array([value % (1 << 8 * dtype.itemsize)], UNSIGNED[dtype.itemsize]).view(dtype)


@cache
def _every_value(dtype: np.dtype) -> np.ndarray:
    return (
        np.arange(1 << 8 * dtype.itemsize, dtype=UNSIGNED[dtype.itemsize]).view(dtype).astype(F32)
    )


def widen(x: np.ndarray) -> np.ndarray:
    """Floats narrower than float32 as float32, which is exact; others as they are."""
    if x.itemsize >= 4:
        return x
    if x.size < _FEW:
        return x.astype(F32)
    if x.dtype == BF16:
        moved = bits(x).astype(np.uint32)
        moved <<= 16
        return moved.view(F32)
    if x.dtype == F16 and (bits(x) & 0x7FFF).max() < _F16_INFINITY:
        # Move the fields into place; the product then corrects the exponent, of subnormals too.
        moved = x.view(np.int16).astype(np.uint32)
        moved <<= 13
        moved &= 0x8FFFE000
        return np.multiply(moved.view(F32), 2.0**112, out=moved.view(F32))
    return _every_value(x.dtype).take(bits(x))


def _round_to_half(x: np.ndarray) -> np.ndarray:
    """float32 to float16, three times as fast as numpy, which branches on each element."""
    size = np.abs(x)
    if not size.max() < _F16_OVERFLOW:
        return x.astype(F16)
    # Adding a power of two 13 binades higher leaves the rounded significand in the low bits.
    anchor = bits(size.clip(_F16_LEAST_NORMAL, _F16_OVERFLOW))
    anchor &= 0x7F800000
    anchor += 13 << 23
    size += anchor.view(F32)
    anchor >>= 13
    anchor += bits(size)
    half = anchor.astype(np.uint16)
    half -= _F16_LEAST_ANCHOR >> 13 & 0xFFFF
    if (negative := np.signbit(x)).any():
        half |= negative.view(np.uint8).astype(np.uint16) << 15
    return half.view(F16)


def round_to(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round floats to the nearest of `dtype`, ties to even. As on a GPU, fp8 saturates.

    In AMD's fnuz types only a finite value does, and an infinity becomes NaN.
    """
    if x.dtype == dtype:
        return x
    x = widen(x)
    if dtype == F16 and x.dtype == F32 and x.size >= _FEW:
        return _round_to_half(x)
    if dtype.itemsize >= 4 or dtype == F16:
        return x.astype(dtype, copy=False)
    if x.dtype == F64:
        x = _round_to_odd(x)
    if dtype.itemsize == 1:
        largest = float(ml_dtypes.finfo(dtype).max)
        clipped = np.clip(x, -largest, largest)
        x = np.where(np.isinf(x), x, clipped) if dtype in FNUZ else clipped
    return x.astype(dtype)


def round_toward_zero(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    nearest = round_to(x, dtype)
    overshot = np.abs(widen(nearest)) > np.abs(widen(x))
    return (bits(nearest) - overshot).view(dtype)


def _round_to_odd(x: np.ndarray) -> np.ndarray:
    """float64 to float32 in the one way that leaves a second rounding correct."""
    short = round_toward_zero(x, F32)
    return (bits(short) | (short != x)).view(F32)


def integer_to_float(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return x.astype(dtype) if dtype.itemsize >= 4 else round_to(x.astype(F64), dtype)


def float_to_integer(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Truncate as PTX's `cvt` does: what is out of range saturates.

    NaN gives 0, or the top bit alone if either type has 64 bits.
    """
    x = widen(x)
    limits = np.iinfo(dtype)
    low, high = float(limits.min), float(limits.max + 1)
    if low <= x.min() and x.max() < high:
        return x.astype(dtype)
    result = np.where((x >= low) & (x < high), x, 0).astype(dtype)
    result[x < low] = limits.min
    result[x >= high] = limits.max
    if 8 in (x.itemsize, dtype.itemsize):
        result[np.isnan(x)] = limits.min or limits.max // 2 + 1
    return result
