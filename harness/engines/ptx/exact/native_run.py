"""The native state of an exact run, which asks the run's rounder what to do at each site."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_double, c_uint32, c_void_p
from enum import IntEnum
from typing import Final

import numpy as np

from kernelgauge.engines.core.bit_casts import BitCasts
from kernelgauge.engines.core.rounders import (
    ByFactor,
    PlannedRounder,
    SitePlan,
    ToBits,
    WatchingRounder,
)
from kernelgauge.engines.core.sites import Rounded, RoundingSite
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.findings import SourceLine

FORMATS: Final = ("float32", "float16", "bfloat16", "tf32")
"""In the order of `Format` in `native/compute/formats.h`."""

_KINDS: Final = tuple(Rounded)
_SITE_ROUNDING: Final = np.dtype(
    [("method", "u4"), ("precision", "u4"), ("spares", "u4"), ("watches", "u4"), ("stretch", "f8")]
)
_PLAN: Final = ctypes.CFUNCTYPE(None, c_uint32)
_ROUND: Final = ctypes.CFUNCTYPE(None, c_uint32, POINTER(c_double), c_uint32)


class _SiteMethod(IntEnum):
    LEAVE = 1
    SCALE = 2
    TO_BITS = 3
    TO_FORMAT = 4
    CALL_BACK = 5


class _ExactRunRecord(ctypes.Structure):
    """`ExactRun` in `native/exact/run.h`."""

    _fields_ = (
        *((name, c_void_p) for name in ("lines", "roles", "sites")),
        ("plan", _PLAN),
        ("round", _ROUND),
        *(
            (name, c_uint32)
            for name in ("is_literal", "has_lost_bits", "has_restored", "narrow_loss")
        ),
    )


def _record_of(plan: SitePlan, watches: bool) -> tuple[int, int, bool, bool, float]:
    if plan is None:
        return _SiteMethod.LEAVE, 0, False, watches, 1.0
    if isinstance(plan, ByFactor):
        return _SiteMethod.SCALE, 0, False, watches, plan.factor
    if isinstance(plan, ToBits):
        return _SiteMethod.TO_BITS, plan.bits, plan.spares_lossless, watches, plan.stretch
    return _SiteMethod.TO_FORMAT, FORMATS.index(plan.format), False, watches, plan.stretch


class NativeExactRun:
    """One launch's. Call `finish` after the launch."""

    def __init__(
        self,
        casts: BitCasts,
        lines: Sequence[SourceLine | None],
        line_numbers: np.ndarray,
        roles: np.ndarray,
    ) -> None:
        """`lines` starts with None. The arrays are by instruction, and must outlive this."""
        self._casts, self._lines = casts, lines
        self._roundings = np.zeros(len(lines) * len(_KINDS) * len(FORMATS), _SITE_ROUNDING)
        self._met: dict[int, RoundingSite] = {}
        self._raised: BaseException | None = None  # No exception may pass through the machine.
        addresses = (array.ctypes.data for array in (line_numbers, roles, self._roundings))
        callbacks = _PLAN(self._plan), _ROUND(self._round)
        self._record = _ExactRunRecord(*addresses, *callbacks, casts.is_literal)

    @property
    def address(self) -> int:
        return ctypes.addressof(self._record)

    def _plan(self, number: int) -> None:
        line, rest = divmod(number, len(_KINDS) * len(FORMATS))
        kind, format_ = divmod(rest, len(FORMATS))
        site = self._met[number] = RoundingSite(self._lines[line], FORMATS[format_], _KINDS[kind])
        rounder, watches = self._casts.rounder, False
        if isinstance(rounder, WatchingRounder):
            rounder, watches = rounder.usually, True
        try:
            if rounder is None or isinstance(rounder, PlannedRounder):
                self._roundings[number] = _record_of(
                    rounder.plan(site) if rounder else None, watches
                )
            else:
                self._roundings["method"][number] = _SiteMethod.CALL_BACK
        except BaseException as error:
            self._raised = error

    def _round(self, number: int, values: "ctypes._Pointer[c_double]", count: int) -> None:
        if self._raised is not None:
            return
        try:
            array = np.ctypeslib.as_array(values, (count,))
            with np.errstate(all="ignore"):
                array[:] = self._casts.at_site(self._met[number], array.copy())
        except BaseException as error:
            self._raised = error

    def finish(self) -> frozenset[RoundingSite]:
        """Tell the run's `BitCasts` what has happened, and return the sites that were met."""
        record, casts, sites = self._record, self._casts, frozenset(self._met.values())
        # The callbacks refer to this object, which would keep the run's tensors until a collection.
        record.plan, record.round = _PLAN(), _ROUND()
        if self._raised is not None:
            raise self._raised
        if record.narrow_loss:
            reason = "it takes apart the bits of a 16-bit float that it has computed"
            raise Unsupported(reason, self._lines[record.narrow_loss - 1])
        casts.has_lost_bits |= bool(record.has_lost_bits)
        casts.has_restored |= bool(record.has_restored)
        kept = {site.format for site in sites if site.rounded is Rounded.KEPT}
        casts.keeps_narrow_rounding |= bool(kept - {"float32"})
        return frozenset(site for site in sites if site.rounded is not Rounded.KEPT)
