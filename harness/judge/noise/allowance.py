"""How far each element of a result may lie from the oracle."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Final

import numpy as np
import torch

from kernelgauge.judge.noise.draw import GAIN
from kernelgauge.judge.numerics import all_finite, distance, ulp
from kernelgauge.judge.oracle.shadows import WIDER

FLIPS: Final = 1.5
"""An integer may be off by this many times its largest flip, as it may pack several codes."""

_DEVIATIONS: Final = 8.0
_ULPS: Final = 2.0
_REFERENCE_ERRORS: Final = 2.0
_JUMP: Final = 1.1  # a near tie that flipped in any noisy run may flip in the kernel
_OUTLIER: Final = 256.0  # times the size that most of a result stays below
_SAMPLED: Final = 512  # elements, from which that size is taken


@dataclass(frozen=True)
class Allowance:
    width: torch.Tensor  # finite
    overflows: torch.Tensor | None  # where the reference and the oracle differ on being finite
    chaotic: torch.Tensor | None  # where rounding alone decides whether the value is finite
    noise: float = 0.0  # the RMS of what the noisy runs changed
    any_finite: bool = False  # every finite value may be right


def _finite_distance(
    values: torch.Tensor, expected: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The distance, with zero where only one of the two is finite, and a mask of those places."""
    apart = distance(values, expected)
    if all_finite(apart):
        return apart, None
    unlike = apart.isinf()
    return apart.masked_fill_(unlike, 0), unlike


def _outliers(expected: torch.Tensor) -> torch.Tensor | None:
    """The elements that are far larger than most, whose errors say nothing of the others'.

    Nearly equal values count once, so that a mask's level is an outlier however often it occurs.
    """
    sizes = expected.abs()
    sampled = sizes.flatten()[:: sizes.numel() // _SAMPLED | 1].bfloat16().float()
    levels = np.unique(sampled.numpy(force=True), equal_nan=False)
    limit = _OUTLIER * float(levels[(len(levels) - 1) * 3 // 4])
    return sizes > limit if 0 < limit < float(sizes.max()) else None


def _typical(errors: torch.Tensor, outliers: torch.Tensor | None) -> torch.Tensor:
    """The errors of all but the outliers. They set a floor, as a few runs may miss an element."""
    return errors if outliers is None else errors[~outliers]


@dataclass(frozen=True)
class Spread:
    """How far noisy runs moved each element. It takes the same memory for any number of them."""

    runs: int = 0
    squares: torch.Tensor | None = None  # their sum
    largest: torch.Tensor | None = None
    chaotic: torch.Tensor | None = None
    overflowed: bool = False  # The reference's own arithmetic overflowed in some run.

    def adding(self, values: torch.Tensor | None, expected: torch.Tensor) -> "Spread":
        if values is None:
            return self
        apart, unlike = _finite_distance(values, expected)
        if self.chaotic is not None:
            unlike = self.chaotic if unlike is None else self.chaotic | unlike
        return Spread(
            self.runs + 1,
            apart.square() if self.squares is None else apart.square().add_(self.squares),
            apart if self.largest is None else torch.maximum(self.largest, apart),
            unlike,
            self.overflowed,
        )


def allowance(
    expected: torch.Tensor,
    dtype: torch.dtype,
    reference: torch.Tensor | None,
    noisy: Spread,
    scale: float = 1.0,
) -> Allowance:
    """Work out the allowance from the oracle's values and the reference's, both `as_numbers`."""
    own, overflows = _finite_distance(expected if reference is None else reference, expected)
    chaotic, largest = noisy.chaotic, noisy.largest
    if dtype not in WIDER:  # discrete: only what a near tie was seen to change
        width = own if largest is None else torch.maximum(own, largest * FLIPS)
        return Allowance(width * scale, overflows, chaotic)

    outliers, noise = _outliers(expected), 0.0
    width = ulp(expected, dtype).mul_(_ULPS)
    if noisy.squares is not None and largest is not None:
        squares = noisy.squares / noisy.runs
        noise = float(_typical(squares, outliers).mean().sqrt())
        spread = squares.clamp_(min=noise * noise).sqrt_().mul_(_DEVIATIONS / GAIN)
        width += torch.maximum(spread, largest * _JUMP)
    own.clamp_(min=_typical(own, outliers).max()).mul_(_REFERENCE_ERRORS)
    return Allowance(torch.maximum(width, own).mul_(scale).nan_to_num_(), overflows, chaotic, noise)


def noise_by_element(expected: torch.Tensor, noisy: Spread) -> torch.Tensor:
    """What the noisy runs allow each element, with no floor from the others."""
    if noisy.squares is None or noisy.largest is None:
        return torch.zeros_like(expected)
    spread = (noisy.squares / noisy.runs).sqrt_().mul_(_DEVIATIONS)
    return spread if noisy.chaotic is None else spread.masked_fill_(noisy.chaotic, torch.inf)


def without_sure_digits(
    room: Allowance, expected: torch.Tensor, usual_size: Callable[[], float]
) -> Allowance | None:
    """The allowance for a result whose noise is as large as itself. None for any other.

    Noise predicts no error there: its exaggerated errors saturate, while real rounding may give an
    outlier. A result that has merely cancelled must still be small beside its usual size.
    """
    squares = _typical(expected.square().nan_to_num_(0, 0), _outliers(expected))  # as the noise is
    if not room.noise or room.noise <= squares.mean().sqrt() / 2:
        return None
    if room.noise * _OUTLIER < (usual := usual_size()):
        return replace(room, width=room.width.clamp(min=usual / 2))
    return replace(room, any_finite=True)
