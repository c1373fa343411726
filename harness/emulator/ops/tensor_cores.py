"""The bits that each card's tensor cores give.

One instruction adds a few products to the accumulator. It aligns them all to the largest exponent,
cuts each to a fixed number of bits below that, and adds them exactly. The figures for the A100,
H100 and B200 give every output that Khattak and Mikaitis recorded: see
`benchmarks/tensor_cores.py`.
"""

from dataclasses import dataclass
from typing import Final

import ml_dtypes
import numpy as np

from kernelgauge.emulator.numerics import F32, F64, round_to, widen
from kernelgauge.ttir import Operation

_NO_EXPONENT: Final = -1 << 12  # of a zero


@dataclass(frozen=True)
class Unit:
    terms: int  # products in one sum
    aligned_bits: int  # that each term keeps below the largest exponent
    sum_bits: int = 24  # that a float32 sum is cut to
    adds_apart: bool = False  # the accumulator is no term of that sum, and is added afterwards

    def multiply(self, a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
        """`a @ b + total`, in the type of `total`."""
        dtype, left, right = total.dtype, widen(a).astype(F64), widen(b).astype(F64)
        plain = left @ right + widen(total)
        a_exponents, b_exponents = _exponents(left, a.dtype), _exponents(right, b.dtype)
        for start in range(0, a.shape[-1], self.terms):
            depth, carried = slice(start, start + self.terms), widen(total).astype(F64)
            carried, apart = (np.zeros_like(carried), carried) if self.adds_apart else (carried, 0)
            largest = (a_exponents[..., depth, None] + b_exponents[..., None, depth, :]).max(-2)
            largest = np.maximum(largest, _exponents(carried, dtype)).clip(-500)
            scale = np.ldexp(1.0, self.aligned_bits - largest)
            products = left[..., depth, None] * right[..., None, depth, :] * scale[..., None, :]
            exact = (np.trunc(products, out=products).sum(-2) + np.trunc(carried * scale)) / scale
            if dtype == F32:
                fraction, exponent = np.frexp(exact)
                exact = np.ldexp(np.trunc(fraction * 2**self.sum_bits), exponent - self.sum_bits)
            total = round_to(exact + apart, dtype)
        return np.where(np.isfinite(plain), total, round_to(plain, dtype))


def _exponents(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A subnormal of `dtype` has that of the least normal."""
    exponents = np.maximum(np.frexp(x)[1] - 1, ml_dtypes.finfo(dtype).minexp)
    return np.where(x == 0, _NO_EXPONENT, exponents).astype(np.int16)


# By compute capability, and by the bytes of an operand. No outputs of Ada's were at hand: it is
# given the A100's units, and the H100's for fp8.
UNITS: Final = {
    80: {2: Unit(8, 24), 4: Unit(4, 24)},
    89: {1: Unit(32, 13, 14), 2: Unit(8, 24), 4: Unit(4, 24)},
    90: {1: Unit(32, 13, 14), 2: Unit(16, 25), 4: Unit(8, 25)},
    100: {1: Unit(32, 25, adds_apart=True), 2: Unit(16, 25), 4: Unit(8, 25)},
}


@dataclass(frozen=True)
class TensorCores:
    capability: int
    every_dot: bool  # otherwise only those of fp8, which can be percents off

    def computes(self, dot: Operation) -> bool:
        element = dot.operands[0].type.element
        return element.startswith("f8") or (self.every_dot and not element.startswith("i"))

    def take_over(self, dot: Operation) -> None:
        dot.attributes["units"] = UNITS[self.capability]
