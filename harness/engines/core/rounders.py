"""Rounders that can say beforehand what they do at a site.

An engine that works on whole arrays just calls them. One that meets a few values at a time, in
native code, asks for each site's plan once and follows that itself.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Final

import numpy as np

from kernelgauge.engines.core.bit_casts import DTYPES
from kernelgauge.engines.core.numerics import F64, round_to, widen
from kernelgauge.engines.core.sites import SIGNIFICANT_BITS, Rounder, RoundingSite

_FLOAT64_BITS: Final = 53
_BEYOND_FLOAT32: Final = np.uint64((1 << _FLOAT64_BITS - SIGNIFICANT_BITS["float32"]) - 1)


def _to_bits(x: np.ndarray, bits: int, *, out: np.ndarray, truncate: bool = False) -> np.ndarray:
    """Keep that many significant bits, and float64's range."""
    lost = np.uint64((1 << _FLOAT64_BITS - bits) - 1)
    raw = out.view(np.uint64)
    np.add(x.view(np.uint64), np.uint64(0) if truncate else lost >> np.uint64(1), out=raw)
    raw &= ~lost
    return out


def in_format(x: np.ndarray, format_: str) -> np.ndarray:
    """As a kernel rounds to that format."""
    if format_ == "tf32":
        return _to_bits(x, SIGNIFICANT_BITS[format_], out=np.empty_like(x), truncate=True)
    return widen(round_to(np.asarray(x), DTYPES[format_])).astype(F64)


@dataclass(frozen=True)
class ByFactor:
    factor: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x * self.factor


@dataclass(frozen=True)
class ToBits:
    """Round to that many significant bits, on a stretched grid."""

    bits: int
    stretch: float
    spares_lossless: bool  # a value that float32 holds stays as it is

    def __call__(self, x: np.ndarray) -> np.ndarray:
        moved = np.asarray(x * self.stretch)
        _to_bits(moved, self.bits, out=moved)
        moved /= self.stretch
        if self.spares_lossless:
            np.copyto(moved, x, where=np.asarray(x).view(np.uint64) & _BEYOND_FLOAT32 == 0)
        return moved


@dataclass(frozen=True)
class ToFormat:
    """Round to a format. With a stretch, a value that it does not hold gets another such error."""

    format: str
    stretch: float = 1.0

    def __call__(self, x: np.ndarray) -> np.ndarray:
        short = in_format(x, self.format)
        if self.stretch == 1:
            return short
        return np.where(short == x, x, in_format(x * self.stretch, self.format) / self.stretch)


SitePlan = ByFactor | ToBits | ToFormat | None
"""What is done to the values that pass one site. None leaves them alone."""


class PlannedRounder(ABC):
    @abstractmethod
    def plan(self, site: RoundingSite) -> SitePlan: ...

    def __call__(self, site: RoundingSite, x: np.ndarray) -> np.ndarray:
        plan = self.plan(site)
        return x if plan is None else plan(x)


@dataclass(frozen=True)
class WatchingRounder:
    """A rounder that does just what `usually` does, as long as that gives finite values."""

    rounder: Rounder
    usually: PlannedRounder

    def __call__(self, site: RoundingSite, x: np.ndarray) -> np.ndarray:
        return self.rounder(site, x)
