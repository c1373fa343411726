"""What may be done at the rounding sites of a run in float64."""

import random
from collections.abc import Callable
from typing import Final

import numpy as np

from kernelgauge.engines.core.bit_casts import DTYPES
from kernelgauge.engines.core.numerics import F64, round_to, widen
from kernelgauge.engines.core.sites import Rounded, RoundingSite

_FLOAT64_BITS: Final = 53
_FLOAT32_BITS: Final = 24
# Two bits fewer, so that a near tie flips here if a few roundings in a row can flip it.
_PERTURBED_BITS: Final = 22
# An element may be off by this many times the largest change that a perturbed run made. Those have
# four times float32's errors. That leaves room for a polynomial which is good to a few float32
# ulps, like the usual one for erf.
DEVIATIONS: Final = 8.0
_BEYOND_FLOAT32: Final = np.uint64((1 << _FLOAT64_BITS - _FLOAT32_BITS) - 1)


def _to_bits(x: np.ndarray, bits: int, *, out: np.ndarray, truncate: bool = False) -> np.ndarray:
    """Keep that many significant bits, and float64's range."""
    lost = np.uint64((1 << _FLOAT64_BITS - bits) - 1)
    raw = out.view(np.uint64)
    np.add(x.view(np.uint64), np.uint64(0) if truncate else lost >> np.uint64(1), out=raw)
    raw &= ~lost
    return out


def rounded(site: RoundingSite, x: np.ndarray) -> np.ndarray:
    """As the kernel itself rounds there."""
    if site.format == "tf32":
        return _to_bits(x, site.bits, out=np.empty_like(x), truncate=True)
    return widen(round_to(np.asarray(x), DTYPES[site.format])).astype(F64)


class Perturbation:
    """Small errors after all arithmetic, to learn how much each element amplifies them.

    It rounds on a grid that is stretched at random. Equal values get equal errors, so ties stay.
    With `spares_lossless`, a result that float32 holds gets no error, since nothing rounded it.
    """

    def __init__(self, seed: int, *, spares_lossless: bool = False) -> None:
        self._rng, self._spares_lossless = random.Random(seed), spares_lossless
        self._stretches: dict[RoundingSite, float] = {}

    def __call__(self, site: RoundingSite, x: np.ndarray) -> np.ndarray:
        if site.rounded is Rounded.CAST:
            return x
        stretch = self._stretches.get(site) or self._rng.uniform(0.5, 1.0)
        if site.source is not None:  # a loop must keep the ties between its trips
            self._stretches[site] = stretch
        if site.rounded is Rounded.CONSTANT:
            # The number that was meant is within half an ulp, and the allowance covers twice that.
            return x * (
                1 + stretch * 2.0 ** (2 - site.bits) / DEVIATIONS * self._rng.choice([-1, 1])
            )
        is_kept = site.rounded is Rounded.KEPT
        moved = np.asarray(x * stretch)
        _to_bits(moved, min(site.bits, _PERTURBED_BITS) if is_kept else _PERTURBED_BITS, out=moved)
        moved /= stretch
        if self._spares_lossless and not is_kept:
            np.copyto(moved, x, where=np.asarray(x).view(np.uint64) & _BEYOND_FLOAT32 == 0)
        return moved


class SomeRoundings:
    """The kernel's own roundings, at the sites that are `on`.

    With a seed, each error is another one of the same size, so that runs are independent samples.
    """

    def __init__(self, on: Callable[[RoundingSite], bool], seed: int | None = None) -> None:
        self._on = on
        self._rng = None if seed is None else random.Random(seed)

    def __call__(self, site: RoundingSite, x: np.ndarray) -> np.ndarray:
        if not self._on(site):
            return x
        short = rounded(site, x)
        if self._rng is None or site.format == "tf32":
            return short
        stretch = self._rng.uniform(0.5, 1.0)
        return np.where(short == x, x, rounded(site, x * stretch) / stretch)
