"""The operations that only a widened kernel has."""

import contextlib
from collections.abc import Iterator
from typing import Final

import numpy as np

from kernelgauge.emulator.numerics import F64, round_to, widen
from kernelgauge.emulator.ops.table import Function, builds, result_dtype
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.rounding import Rounder, RoundingSite
from kernelgauge.ttir import Operation

ROUND: Final = "kg.round"
NARROW: Final = "kg.narrow"
REFUSE: Final = "kg.refuse"

_rounders: list[Rounder] = []


@contextlib.contextmanager
def rounding_with(rounder: Rounder) -> Iterator[None]:
    """For launches of kernels that were widened with sites."""
    _rounders.append(rounder)
    try:
        yield
    finally:
        _rounders.pop()


def at_site(site: RoundingSite) -> Function:
    return lambda x: _rounders[-1](site, x)


@builds(ROUND)
def _round(op: Operation) -> Function:
    return at_site(op.attributes["site"])


@builds(NARROW)
def _narrow(op: Operation) -> Function:
    """For an operation that needs a float's own bits. If `strict`, no bit may be lost."""
    dtype, strict = result_dtype(op), op.attributes["strict"]

    def narrow(x: np.ndarray) -> np.ndarray:
        short = round_to(x, dtype)
        if strict and not np.array_equal(widen(short).astype(F64), x, equal_nan=True):
            raise Unsupported("it reads the bits of a float that it has computed", op.source)
        return short

    return narrow


@builds(REFUSE)
def _refuse(op: Operation) -> Function:
    raise Unsupported(op.attributes["reason"])
