"""The operations that only a widened kernel has."""

import contextlib
from collections.abc import Iterator
from typing import Final

import numpy as np

from kernelgauge.engines.core.bit_casts import DTYPES, BitCasts
from kernelgauge.engines.core.numerics import F64, round_to, widen
from kernelgauge.engines.core.sites import RoundingSite
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.ops.table import Function, builds
from kernelgauge.model.errors import Unsupported

ROUND: Final = "kg.round"
NARROW: Final = "kg.narrow"
WIDEN: Final = "kg.widen"
REFUSE: Final = "kg.refuse"


class CurrentRun:
    """Leads the operations of one widened kernel, which is cached, to the run that launches it."""

    casts: BitCasts  # set during a launch

    @contextlib.contextmanager
    def using(self, casts: BitCasts) -> Iterator[None]:
        """A kernel that was widened with sites needs `casts` to have a rounder."""
        self.casts = casts
        try:
            yield
        finally:
            del self.casts

    def at_site(self, site: RoundingSite) -> Function:
        return lambda x: self.casts.at_site(site, x)


@builds(ROUND)
def _round(op: Operation) -> Function:
    return op.attributes["run"].at_site(op.attributes["site"])


@builds(NARROW)
def _narrow(op: Operation) -> Function:
    """For an operation that needs a float in its own type. If `strict`, no bit may be lost."""
    run, format_ = op.attributes["run"], op.attributes["site"].format

    def strictly(x: np.ndarray) -> np.ndarray:
        short = round_to(x, DTYPES[format_])
        if not np.array_equal(widen(short).astype(F64), x, equal_nan=True):
            raise Unsupported("it gives tl.dot_scaled a float that it has computed", op.source)
        return short

    if op.attributes["strict"]:
        return strictly
    return lambda x: run.casts.narrowed(x, format_, op.source)


@builds(WIDEN)
def _widen(op: Operation) -> Function:
    """For a float that was made of bits. The further operands are those that gave the bits."""
    run, format_ = op.attributes["run"], op.attributes["site"].format
    may_round = op.attributes["may_round"]

    if op.attributes["computes"]:
        return lambda made: run.casts.kept(widen(made).astype(F64), format_, op.source)

    def widened(made: np.ndarray, *origins: np.ndarray) -> np.ndarray:
        casts = run.casts
        casts.has_lost_bits |= may_round
        return casts.widened(widen(made).astype(F64), format_, origins, op.source)

    return widened


@builds(REFUSE)
def _refuse(op: Operation) -> Function:
    raise Unsupported(op.attributes["reason"])
