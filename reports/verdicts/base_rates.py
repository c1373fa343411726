"""Nonparametric tests of whether outliers or a second mode could explain a segment of runs.

`segment` holds the runs of the shorter of two adjacent levels, and `usual` those of the longer.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from kernelgauge.reports.verdicts.noise import Floats, median
from kernelgauge.reports.verdicts.shapes import OUTLIER_Z, SHORTEST_LEVEL

# Base rates are estimated from at most this many series and runs, which keeps the cost linear.
MOST_PEERS, MOST_PEER_RUNS = 500, 365
# A run counts as shifted only if it moved at least this share of the segment's median shift.
PART_WAY = 0.4
# A segment is tested whole, and again without these shares of its least shifted runs.
LEFT_OUT = (0, 0.15, 0.3, 0.45)
# A deviation in another series counts toward the base rate if it is this share of the shift.
NEARLY = 0.85


class BaseRates:
    """How often each series deviates from its level by a given amount."""

    def __init__(self, residuals: Sequence[Floats]) -> None:
        peers = residuals[:: 1 + (len(residuals) - 1) // MOST_PEERS]
        rows = [row[-MOST_PEER_RUNS:] for row in peers]
        self._weight = len(residuals) / len(peers)
        self._counts = np.array([len(row) for row in rows])
        self._table = np.zeros((len(rows), self._counts.max()), np.float32)
        for index, row in enumerate(rows):
            self._table[index, : len(row)] = row

    def expected(self, usual: Floats, segment: Floats) -> float:
        """The expected number of series in which chance alone would produce such a segment."""
        usual, segment, least = *_upward(usual, segment), math.inf
        typical = self._rates(median(segment))
        for cutoff, earlier, now in _cutoffs(usual, segment):
            rates = self._rates(cutoff)
            calm = special.bdtr(earlier, len(usual), rates)
            past_cutoff = special.bdtrc(now - 1, len(segment), rates)
            further = np.minimum(typical / np.maximum(rates, 1e-9), 1)
            half_typical = special.bdtrc((now - 1) // 2, now, further)
            least = min(least, self._weight * float(np.sum(calm * past_cutoff * half_typical)))
        return least

    def _rates(self, distance: float) -> Floats:
        near = np.float32(NEARLY * distance)
        deviations = np.maximum((self._table > near).sum(axis=1), (self._table < -near).sum(axis=1))
        return deviations / self._counts


def revisit_p(usual: Floats, segment: Floats, sigma: float) -> float:
    """Fisher's exact p that the segment differs, if the series has two modes; otherwise 0.

    It has two if at least two of the usual runs reach the segment's level, or two of the segment's
    runs fall back from it.
    """
    usual, segment = _upward(usual, segment)
    beyond = max(OUTLIER_Z * sigma, (1 - PART_WAY) * median(segment))
    if np.sum(usual > beyond) < 2 and np.sum(segment < median(segment) - beyond) < 2:
        return 0.0
    total = len(usual) + len(segment)
    tails = (
        stats.hypergeom.sf(now - 1, total, earlier + now, len(segment))
        for _, earlier, now in _cutoffs(usual, segment)
    )
    return float(min(tails, default=1.0))


def _upward(usual: Floats, segment: Floats) -> tuple[Floats, Floats]:
    centre = median(usual)
    sign = 1 if median(segment) >= centre else -1
    return (usual - centre) * sign, (segment - centre) * sign


def _cutoffs(usual: Floats, segment: Floats) -> list[tuple[float, int, int]]:
    """Cutoffs that separate the segment, each with how many usual and segment runs reach it."""
    ordered, floor = np.sort(segment), PART_WAY * median(segment)
    cutoffs = {max(float(ordered[int(share * len(segment))]), floor) for share in LEFT_OUT}
    counts = [
        (cutoff, int(np.sum(usual >= cutoff)), int(np.sum(segment >= cutoff))) for cutoff in cutoffs
    ]
    return [count for count in counts if count[2] >= SHORTEST_LEVEL]
