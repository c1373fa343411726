"""What may be done at the rounding sites of a run in float64."""

import random
from collections.abc import Callable
from dataclasses import replace
from typing import Final

import numpy as np

from kernelgauge.engines.core.rounders import (
    ByFactor,
    PlannedRounder,
    SitePlan,
    ToBits,
    ToFormat,
    in_format,
)
from kernelgauge.engines.core.sites import SIGNIFICANT_BITS, Rounded, RoundingSite

# Two fewer than float32's, so that a near tie flips here if a few roundings in a row can flip it.
_PERTURBED_BITS: Final = 22
# An element may be off by this many times the largest change that a perturbed run made. Those have
# four times float32's errors. That leaves room for a polynomial which is good to a few float32
# ulps, like the usual one for erf.
DEVIATIONS: Final = 8.0


def rounded(site: RoundingSite, x: np.ndarray) -> np.ndarray:
    """As the kernel itself rounds there."""
    return in_format(x, site.format)


class Perturbation(PlannedRounder):
    """Small errors after all arithmetic, to learn how much each element amplifies them.

    It rounds on a grid that is stretched at random. Equal values get equal errors, so ties stay.
    With `spares_lossless`, a result that float32 holds gets no error, since nothing rounded it.
    """

    def __init__(self, seed: int, *, spares_lossless: bool = False) -> None:
        self._rng, self._spares_lossless = random.Random(seed), spares_lossless
        self._stretches: dict[RoundingSite, float] = {}

    def plan(self, site: RoundingSite) -> SitePlan:
        if site.rounded is Rounded.CAST:
            return None
        stretch = self._stretches.get(site) or self._rng.uniform(0.5, 1.0)
        if site.source is not None:  # a loop must keep the ties between its trips
            self._stretches[site] = stretch
        if site.rounded is Rounded.CONSTANT:
            # The number that was meant is within half an ulp, and the allowance covers twice that.
            error = stretch * 2.0 ** (2 - site.bits) / DEVIATIONS
            return ByFactor(1 + error * self._rng.choice([-1, 1]))
        if site.rounded is Rounded.KEPT:
            return ToBits(min(site.bits, _PERTURBED_BITS), stretch, spares_lossless=False)
        return ToBits(_PERTURBED_BITS, stretch, self._spares_lossless)


class SomeRoundings(PlannedRounder):
    """The kernel's own roundings, at the sites that are `on`.

    With a seed, each error is another one of the same size, so that runs are independent samples.
    With `operand_format`, the wider operands of products are narrowed to that.
    """

    def __init__(
        self,
        on: Callable[[RoundingSite], bool],
        seed: int | None = None,
        operand_format: str | None = None,
    ) -> None:
        self._on, self._operand_format = on, operand_format
        self._rng = None if seed is None else random.Random(seed)

    def plan(self, site: RoundingSite) -> SitePlan:
        narrow = self._operand_format
        if narrow and site.rounded is Rounded.OPERAND and site.bits > SIGNIFICANT_BITS[narrow]:
            site = replace(site, format=narrow)
        if not self._on(site):
            return None
        if self._rng is None or site.format == "tf32":
            return ToFormat(site.format)
        return ToFormat(site.format, self._rng.uniform(0.5, 1.0))
