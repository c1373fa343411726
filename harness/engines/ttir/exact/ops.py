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

_runs: list[BitCasts] = []


@contextlib.contextmanager
def running_with(casts: BitCasts) -> Iterator[None]:
    """For launches of widened kernels. One that has sites needs `casts` to have a rounder."""
    _runs.append(casts)
    try:
        yield
    finally:
        _runs.pop()


def at_site(site: RoundingSite) -> Function:
    return lambda x: _runs[-1].at_site(site, x)


@builds(ROUND)
def _round(op: Operation) -> Function:
    return at_site(op.attributes["site"])


@builds(NARROW)
def _narrow(op: Operation) -> Function:
    """For an operation that needs a float in its own type. If `strict`, no bit may be lost."""
    format_ = op.attributes["site"].format

    def strictly(x: np.ndarray) -> np.ndarray:
        short = round_to(x, DTYPES[format_])
        if not np.array_equal(widen(short).astype(F64), x, equal_nan=True):
            raise Unsupported("it gives tl.dot_scaled a float that it has computed", op.source)
        return short

    if op.attributes["strict"]:
        return strictly
    return lambda x: _runs[-1].narrowed(x, format_, op.source)


@builds(WIDEN)
def _widen(op: Operation) -> Function:
    """For a float that was made of bits. The further operands are those that gave the bits."""
    format_, may_round = op.attributes["site"].format, op.attributes["may_round"]

    if op.attributes["computes"]:
        return lambda made: _runs[-1].kept(widen(made).astype(F64), format_, op.source)

    def widened(made: np.ndarray, *origins: np.ndarray) -> np.ndarray:
        casts = _runs[-1]
        casts.has_lost_bits |= may_round
        return casts.widened(widen(made).astype(F64), format_, origins, op.source)

    return widened


@builds(REFUSE)
def _refuse(op: Operation) -> Function:
    raise Unsupported(op.attributes["reason"])
