"""The bits that each card's tensor cores give.

One instruction adds a few products to the accumulator. It aligns them all to the largest exponent,
cuts each to a fixed number of bits below that, and adds them exactly. The figures for the A100,
H100 and B200 give every output that Khattak and Mikaitis recorded: see
`benchmarks/tensor_cores.py`. Those for the MI300X give errors of the right size, and not its bits.
"""

from dataclasses import dataclass
from typing import Final

import ml_dtypes
import numpy as np

from kernelgauge.engines.core.numerics import F32, F64, round_to, widen
from kernelgauge.engines.ttir.ir import Operation

_NO_EXPONENT: Final = -1 << 12  # of a zero


@dataclass(frozen=True)
class TensorCore:
    terms: int  # products in one sum
    aligned_bits: int  # that each term keeps below the largest exponent
    sum_bits: int = 24  # that a float32 sum is cut to
    adds_apart: bool = False  # the accumulator is no term of that sum, and is added afterwards

    def multiply(self, a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
        """`a @ b + total`, in the type of `total`."""
        dtype, left, right = total.dtype, widen(a).astype(F64), widen(b).astype(F64)
        plain = left @ right + widen(total)
        # Zeros that pad a tile add no product, and most of a small case's tiles are padding.
        rows, depth, cols = _extent(left, -2), _extent(left, -1), _extent(right, -1)
        held = np.s_[..., :rows, :cols]
        left, right = left[..., :rows, :depth], right[..., :depth, :cols]
        a_exponents, b_exponents = _exponents(left, a.dtype), _exponents(right, b.dtype)
        if a.itemsize == 1:  # float32 holds a product of fp8 values, however it is aligned
            left, right = left.astype(F32), right.astype(F32)
        left = np.broadcast_to(left, (*plain.shape[:-2], rows, depth))
        total = np.broadcast_to(total, plain.shape)
        for start in range(0, a.shape[-1], self.terms):
            terms, carried = slice(start, start + self.terms), widen(total).astype(F64)
            carried, apart = (np.zeros_like(carried), carried) if self.adds_apart else (carried, 0)
            exponents = a_exponents[..., terms, None] + b_exponents[..., None, terms, :]
            largest = _exponents(carried, dtype)
            largest[held] = np.maximum(largest[held], exponents.max(-2, initial=_NO_EXPONENT))
            scale = np.ldexp(1.0, self.aligned_bits - largest.clip(-500))
            products = left[..., terms, None] * right[..., None, terms, :]
            # Only products of zero meet a scale that their type does not hold.
            factor = scale[held].clip(max=np.finfo(left.dtype).max).astype(left.dtype)
            products *= factor[..., None, :]
            exact = np.trunc(carried * scale)
            exact[held] += np.trunc(products, out=products).sum(-2, F64)
            exact /= scale
            if dtype == F32:
                fraction, exponent = np.frexp(exact)
                exact = np.ldexp(np.trunc(fraction * 2**self.sum_bits), exponent - self.sum_bits)
            total = round_to(exact + apart, dtype)
        return np.where(np.isfinite(plain), total, round_to(plain, dtype))


def _extent(tiles: np.ndarray, axis: int) -> int:
    """How far along `axis` any of the tiles holds more than zeros."""
    return int(np.nonzero(np.moveaxis(tiles, axis, 0))[0].max(initial=-1)) + 1


def _exponents(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A subnormal of `dtype` has that of the least normal."""
    exponents = np.maximum(np.frexp(x)[1] - 1, ml_dtypes.finfo(dtype).minexp)
    return np.where(x == 0, _NO_EXPONENT, exponents).astype(np.int16)


# By compute capability, and by the bytes of an operand. No outputs of Ada's were at hand: it is
# given the A100's units, and the H100's for fp8.
UNITS: Final = {
    80: {2: TensorCore(8, 24), 4: TensorCore(4, 24)},
    89: {1: TensorCore(32, 13, 14), 2: TensorCore(8, 24), 4: TensorCore(4, 24)},
    90: {1: TensorCore(32, 13, 14), 2: TensorCore(16, 25), 4: TensorCore(8, 25)},
    # The MI300X, with the widths of Microsoft's MMA-Sim. Its rounding of the accumulator is left
    # out, and so is the order of the products, which depends on the instruction and on `kpack`.
    94: {size: TensorCore(16 // size, 24, 31, adds_apart=True) for size in (1, 2, 4)},
    100: {1: TensorCore(32, 25, adds_apart=True), 2: TensorCore(16, 25), 4: TensorCore(8, 25)},
}
_APPROXIMATE: Final = frozenset({94})


@dataclass(frozen=True)
class TensorCores:
    capability: int
    every_dot: bool  # otherwise only those of fp8, which can be percents off

    @property
    def gives_the_cards_bits(self) -> bool:
        return self.capability not in _APPROXIMATE

    def computes(self, dot: Operation) -> bool:
        element = dot.operands[0].type.element
        return element.startswith("f8") or (self.every_dot and not element.startswith("i"))

    def take_over(self, dot: Operation) -> None:
        dot.attributes["units"] = UNITS[self.capability]
