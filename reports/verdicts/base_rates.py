"""Could outliers or a second mode have made this spell? Tests that assume no bell curve."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from kernelgauge.reports.verdicts.noise import Floats, median
from kernelgauge.reports.verdicts.shapes import OUTLIER_Z, SHORTEST_LEVEL

# Bounds on the sample that precedents are counted in, which keep the cost linear.
MOST_PEERS, MOST_PEER_RUNS = 500, 365
# A run belongs to a spell if it went at least this much of the way.
PART_WAY = 0.4
# A spell is tried whole, and without these shares of its mildest runs.
LEFT_OUT = (0, 0.15, 0.3, 0.45)
# Another series' stray is a precedent if it went nearly as far.
NEARLY = 0.85


class Precedents:
    """How often each series strays from its level by a given amount."""

    def __init__(self, residuals: Sequence[Floats]) -> None:
        peers = residuals[:: 1 + (len(residuals) - 1) // MOST_PEERS]
        rows = [row[-MOST_PEER_RUNS:] for row in peers]
        self._weight = len(residuals) / len(peers)
        self._counts = np.array([len(row) for row in rows])
        self._table = np.zeros((len(rows), self._counts.max()), np.float32)
        for index, row in enumerate(rows):
            self._table[index, : len(row)] = row

    def expected(self, usual: Floats, spell: Floats) -> float:
        """The number of series in which chance alone would set a spell so far apart."""
        usual, spell, least = *_upward(usual, spell), math.inf
        typical = self._rates(median(spell))
        for bar, earlier, now in _bars(usual, spell):
            rates = self._rates(bar)
            calm = special.bdtr(earlier, len(usual), rates)
            past_bar = special.bdtrc(now - 1, len(spell), rates)
            further = np.minimum(typical / np.maximum(rates, 1e-9), 1)
            half_typical = special.bdtrc((now - 1) // 2, now, further)
            least = min(least, self._weight * float(np.sum(calm * past_bar * half_typical)))
        return least

    def _rates(self, distance: float) -> Floats:
        near = np.float32(NEARLY * distance)
        strays = np.maximum((self._table > near).sum(axis=1), (self._table < -near).sum(axis=1))
        return strays / self._counts


def revisit_p(usual: Floats, spell: Floats, sigma: float) -> float:
    """For a series that has strayed to the spell's level before, Fisher's exact p; otherwise 0."""
    usual, spell = _upward(usual, spell)
    beyond = max(OUTLIER_Z * sigma, (1 - PART_WAY) * median(spell))
    if np.sum(usual > beyond) < 2 and np.sum(spell < median(spell) - beyond) < 2:
        return 0.0
    tails = (
        sum(
            math.comb(len(spell), inside) * math.comb(len(usual), earlier + now - inside)
            for inside in range(now, min(len(spell), earlier + now) + 1)
        )
        / math.comb(len(usual) + len(spell), earlier + now)
        for _, earlier, now in _bars(usual, spell)
    )
    return min(tails, default=1.0)


def _upward(usual: Floats, spell: Floats) -> tuple[Floats, Floats]:
    centre = median(usual)
    sign = 1 if median(spell) >= centre else -1
    return (usual - centre) * sign, (spell - centre) * sign


def _bars(usual: Floats, spell: Floats) -> list[tuple[float, int, int]]:
    """Heights that set the spell apart, with how many runs of each side reach them."""
    ordered, floor = np.sort(spell), PART_WAY * median(spell)
    bars = {max(float(ordered[int(share * len(spell))]), floor) for share in LEFT_OUT}
    counts = [(bar, int(np.sum(usual >= bar)), int(np.sum(spell >= bar))) for bar in bars]
    return [count for count in counts if count[2] >= SHORTEST_LEVEL]
