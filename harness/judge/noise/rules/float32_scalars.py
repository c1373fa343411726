"""A kernel gets Python floats as float32, so its `1 - beta` is off by hundreds of ulps."""

from typing import Any, Final

import numpy as np
import torch

from kernelgauge.judge.noise.draw import GAIN, Draw

_FLOAT32: Final = torch.finfo(torch.float32)


class _Nudged(float):
    """A Python float with a rounding error. To `==` and as a key it is still the one it was."""

    exact: float

    def __eq__(self, other: object) -> bool:
        return self.exact == getattr(other, "exact", other)

    def __ne__(self, other: object) -> bool:
        return self.exact != getattr(other, "exact", other)

    def __hash__(self) -> int:
        return hash(self.exact)


def disturb_argument(draw: Draw, value: Any) -> Any:
    if type(value) is not float or not _rounds(draw, value):
        return value
    nudged = _Nudged(value * (1 + _error(draw, value)))
    nudged.exact = value
    return nudged


def disturb_constant(draw: Draw, value: float) -> float:
    """For a `beta` that is a constant of the reference's, and no input.

    Python's `1 - beta` is known by being small, yet a multiple of float64's spacing below 1.
    """
    complement = 0 < value < 0.25 and (value * 2.0**53).is_integer() and _rounds(draw, value)
    return value + _error(draw, value) / 2 if complement else value


def _error(draw: Draw, value: float) -> float:
    """The same in every step, as a rounded constant's is, and another for each constant."""
    drawn = GAIN * _FLOAT32.eps * draw.rng.uniform(0.2, 0.4) * draw.rng.choice([-1, 1])
    return draw.scalar_errors.setdefault(float(value), drawn)


def _rounds(draw: Draw, value: float) -> bool:
    in_range = draw.dtype != torch.float64 and abs(value) < _FLOAT32.max
    return in_range and float(np.float32(value)) != float(value)
