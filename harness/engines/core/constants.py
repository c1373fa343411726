"""Recover the numbers that an author wrote from the constants that the compiler rounded."""

import math
from typing import Final

import numpy as np

from kernelgauge.engines.core.numerics import F32, F64, widen

_FAMILIAR: Final = (
    *(math.log2(math.e), math.log(2), math.pi, 2 * math.pi, math.sqrt(2), math.sqrt(0.5)),
    *(math.sqrt(2 / math.pi), 1 / math.sqrt(2 * math.pi), 2 / math.sqrt(math.pi)),
)
_BY_FLOAT32: Final = {float(np.float32(value)): value for value in _FAMILIAR}
_SHORT_BITS: Final = 4


def is_short(values: np.ndarray) -> bool:
    """Whether the values are surely unrounded: small integers, or of few significant bits."""
    values = widen(values).astype(F64)
    values = values[np.isfinite(values)]
    small_integer = (values == np.rint(values)) & (np.abs(values) < 256)
    return bool((small_integer | (np.frexp(values)[0] * 2**_SHORT_BITS % 1 == 0)).all())


def as_written(values: np.ndarray) -> np.ndarray:
    """Guess the float64 values that the author wrote.

    A wrong guess is within the constant's rounding, which the judge allows for. A right one brings
    the exact run so close to the oracle that no perturbed run is needed.
    """
    wide = widen(values).astype(F64)
    if values.size > 1 or values.dtype != F32 or not np.isfinite(wide).all():
        return wide
    shortest = float(np.format_float_scientific(values.flat[0]))
    return np.full(
        values.shape, math.copysign(_BY_FLOAT32.get(abs(wide.item()), shortest), shortest)
    )
