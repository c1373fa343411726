"""Find the line behind a NaN or an infinity, for an engine that offers only an exact run.

That run shows what each line gives, and not what it was given. So it cannot tell a mask from a
fault, and serves only to place a fault that is already known.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Final

import numpy as np

from kernelgauge.engines.core.bit_casts import DTYPES
from kernelgauge.engines.core.memory import as_elements
from kernelgauge.engines.core.numerics import F32, F64, round_to, widen
from kernelgauge.engines.core.records import Buffer
from kernelgauge.engines.core.sites import Rounder, RoundingSite
from kernelgauge.model.findings import SourceLine

_MOST_SUSPECTS: Final = 8  # Each costs a run to rule out.
_LARGE: Final = {"float16": 6e4}  # what takes the place of an infinity
_LARGE_OTHERWISE: Final = 1e30


def with_shadow(buffer: Buffer) -> Buffer:
    """Give a buffer shadows that start as its own values."""
    data = buffer.data
    assert data is not None
    shadow = functools.cache(lambda dtype: as_elements(data, dtype).astype(F64))
    return replace(buffer, shadow=shadow)


def origin_of_non_finite(run: Callable[[Rounder], int]) -> SourceLine | None:
    """The first line that gives such a value, and with a finite one in its place leaves fewer.

    `run` makes an exact run with a rounder, and counts the NaNs and infinities in the output.
    """
    suspects: dict[RoundingSite, None] = {}

    def as_the_kernel(spared: RoundingSite | None, site: RoundingSite, x: np.ndarray) -> np.ndarray:
        short = widen(round_to(np.asarray(x), DTYPES.get(site.format, F32))).astype(F64)
        if site.source and not np.isfinite(short).all():
            suspects[site] = None
        if site != spared:
            return short
        large = _LARGE.get(site.format, _LARGE_OTHERWISE)
        return np.nan_to_num(short, nan=1.0, posinf=large, neginf=-large)

    lost = run(functools.partial(as_the_kernel, None))
    for suspect in list(suspects)[:_MOST_SUSPECTS]:
        if run(functools.partial(as_the_kernel, suspect)) < lost:
            return suspect.source
    return None
