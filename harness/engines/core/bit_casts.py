"""Floats that an exact run has to hand over as bits, and the floats that it gets back.

Bit casts and inline PTX need a float in its own type, so they round it. A float that comes back
within a step of one that went in has merely been rounded, as by a PTX cast or by stochastic
rounding, and the run goes on with the value that went in.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

import numpy as np

from kernelgauge.engines.core.constants import is_short
from kernelgauge.engines.core.numerics import BF16, F16, F32, F64, bits, round_to, widen
from kernelgauge.engines.core.sites import Rounded, Rounder, RoundingSite
from kernelgauge.model.findings import SourceLine

DTYPES: Final = {"float32": F32, "float16": F16, "bfloat16": BF16}
_TO_FLIP: Final = 3.0  # so many rounding errors usually move a value to another neighbour
_TF32_LOST_BITS: Final = 0x1FFF
# Two steps, since a float is rounded once to give its bits, and they may be rounded again.
_RELATIVE_REACH: Final = {"float16": 2.0**-9, "bfloat16": 2.0**-6, "float32": 2.0**-6}
_LEAST_REACH: Final = {"float16": 2.0**-23, "bfloat16": 2.0**-126, "float32": 2.0**-126}


def narrowest_format(values: np.ndarray) -> str:
    """The narrowest format that holds all these float64 values. Most likely it rounded them."""
    with np.errstate(all="ignore"):
        for name in ("bfloat16", "float16"):
            if np.array_equal(widen(round_to(values, DTYPES[name])), values, equal_nan=True):
                return name
        return "float32" if (bits(values.astype(F32)) & _TF32_LOST_BITS).any() else "tf32"


def _is_within_a_step(made: np.ndarray, origin: np.ndarray, format_: str) -> bool:
    reach = np.abs(origin) * _RELATIVE_REACH[format_] + _LEAST_REACH[format_]
    with np.errstate(all="ignore"):
        return not ((np.abs(made - origin) > reach) & np.isfinite(made)).any()


@dataclass
class BitCasts:
    """The bit casts of one run, and what they have done to its floats."""

    rounder: Rounder | None = None
    is_literal: bool = False  # never take a float that was made of bits for a rounding
    has_lost_bits: bool = False  # a float was rounded to give its bits
    has_restored: bool = False  # a float that came back was taken for a rounding
    keeps_narrow_rounding: bool = False  # a rounding coarser than float32 stays in the run
    sites: set[RoundingSite] = field(default_factory=set)  # where roundings were taken out

    def at_site(self, site: RoundingSite, x: np.ndarray) -> np.ndarray:
        return x if self.rounder is None else self.rounder(site, x)

    def narrowed(self, x: np.ndarray, format_: str, source: SourceLine | None) -> np.ndarray:
        """Round `x` to its own type, so that its bits can be taken."""
        short = round_to(x, DTYPES[format_])
        is_exact = (widen(short).astype(F64) == x) | np.isnan(x)
        if is_exact.all():
            return short
        self.has_lost_bits = True
        if self.rounder is None or self.is_literal:
            return short
        moved = self.rounder(RoundingSite(source, format_, Rounded.KEPT), x)
        return round_to(np.where(is_exact, x, x + _TO_FLIP * (moved - x)), DTYPES[format_])

    def widened(
        self,
        made: np.ndarray,
        format_: str,
        origins: Sequence[np.ndarray],
        source: SourceLine | None,
    ) -> np.ndarray:
        """The value to go on with, for floats of `format_` that were made of bits.

        `origins` are the floats of the same shape whose bits may have gone into them.
        """
        if self.is_literal or not made.size:
            return made
        for origin in origins:
            origin = np.copysign(origin, made)  # a trick may set the sign bit too
            if _is_within_a_step(made, origin, format_):
                return self._restored(made, origin, source)
        if not self.has_lost_bits or is_short(made):
            return made
        return self.kept(made, narrowest_format(made), source)

    def _restored(
        self, made: np.ndarray, origin: np.ndarray, source: SourceLine | None
    ) -> np.ndarray:
        is_restored = np.isfinite(made) & np.isfinite(origin) & (made != origin)
        if not is_restored.any():
            return made
        self.has_restored = True
        self.sites.add(site := RoundingSite(source, narrowest_format(made), Rounded.CAST))
        restored = np.where(is_restored, origin, made)
        # Where this rounding is switched on, it is the trick's own, which may be a stochastic one.
        return restored if self.at_site(site, restored) is restored else made

    def kept(self, made: np.ndarray, format_: str, source: SourceLine | None) -> np.ndarray:
        """Go on with floats whose rounding to `format_` the run cannot undo."""
        self.keeps_narrow_rounding |= format_ != "float32"
        return self.at_site(RoundingSite(source, format_, Rounded.KEPT), made)
