"""Propose where a series steps or ramps. Whether to believe it is decided in `changepoints`."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kernelgauge.reports.verdicts.noise import Floats, median

# A level has to hold for this many runs: two bad nights in a row are common in a large suite.
SHORTEST_LEVEL = 3
# Proposals are generous, since each is tested afterwards.
PROPOSAL_Z = 3.2
# A value is clipped to this many standard deviations from the median of its neighbours.
OUTLIER_Z = 3.0
# A shorter ramp is a step whose place is uncertain.
SHORTEST_RAMP = 8
RAMP_GRID = 20

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Ramp:
    start: int  # the last run at the first level
    stop: int  # the first run at the second
    before: float
    after: float
    leverage: float  # the variance of after - before, in units of one run's variance
    misfit: float  # sum of squares


def without_outliers(values: Floats, sigma: float) -> Floats:
    """Pull lone values toward their neighbours, and leave steps sharp."""
    reach = SHORTEST_LEVEL - 1
    middle = np.sort(sliding_window_view(values, 2 * reach + 1))[:, reach]
    middle = middle[np.clip(np.arange(len(values)) - reach, 0, len(middle) - 1)]
    return middle + np.clip(values - middle, -OUTLIER_Z * sigma, OUTLIER_Z * sigma)


def propose_steps(values: Floats, sigma: float) -> list[int]:
    """Seeded binary segmentation: windows of every scale, so a short bump is seen too."""
    sums = np.concatenate([[0.0], np.cumsum(values - values[0])])
    low, cut, high = _windows(len(values))
    left, right = cut - low, high - cut
    contrast = (sums[high] - sums[cut]) / right - (sums[cut] - sums[low]) / left
    z = np.abs(contrast) / np.sqrt(1 / left + 1 / right) / sigma
    steps: list[int] = []
    live = np.flatnonzero(z > PROPOSAL_Z)
    while len(live):
        best = int(cut[live[np.argmax(z[live])]])
        steps.append(best)
        live = live[(high[live] <= best) | (low[live] >= best)]
    return sorted(steps)


def place_steps(values: Floats, steps: list[int], sigma: float) -> list[int]:
    """Move each step to where the levels on its two sides fit best."""
    edges = [0, *steps, len(values)]
    for i in range(1, len(edges) - 1):
        low, cut, high = edges[i - 1 : i + 2]
        levels = median(values[low:cut]), median(values[cut:high])
        window = np.clip(values[low:high], min(levels) - 2 * sigma, max(levels) + 2 * sigma)
        left = np.arange(SHORTEST_LEVEL, len(window) - SHORTEST_LEVEL + 1)
        gain = np.cumsum(window - window.mean())[left - 1] ** 2 / (left * (len(window) - left))
        edges[i] = low + int(left[np.argmax(gain)])
    return edges[1:-1]


def step_misfit(values: Floats, edges: list[int]) -> float:
    return sum(float(np.var(values[low:high])) * (high - low) for low, high in pairwise(edges))


def best_ramp(values: Floats) -> Ramp | None:
    """The least-squares fit of a level, a straight slope and another level."""
    grid = np.unique(np.linspace(0, len(values) - 1, RAMP_GRID).round().astype(int))
    first, second = np.nonzero(grid[None, :] - grid[:, None] >= SHORTEST_RAMP)
    if not len(first):
        return None
    start, stop = grid[first, None], grid[second, None]
    shapes = np.clip((np.arange(len(values)) - start) / (stop - start), 0, 1)
    means = shapes.mean(axis=1)
    centred = values - values.mean()
    norms = (shapes**2).sum(axis=1) - len(values) * means**2
    sizes = shapes @ centred / norms
    best = int(np.argmax(sizes**2 * norms))
    before = float(values.mean() - sizes[best] * means[best])
    return Ramp(
        start=int(start[best, 0]),
        stop=int(stop[best, 0]),
        before=before,
        after=before + float(sizes[best]),
        leverage=1 / float(norms[best]),
        misfit=float(centred @ centred - sizes[best] ** 2 * norms[best]),
    )


@lru_cache(maxsize=16)
def _windows(count: int) -> tuple[Indices, Indices, Indices]:
    """Every cut of half-overlapping windows that halve in width, as (low, cut, high)."""
    lows, cuts, highs = [], [], []
    width = count
    while width >= 2 * SHORTEST_LEVEL:
        starts = np.linspace(0, count - width, 2 * -(-count // width) - 1).round().astype(np.intp)
        offsets = np.arange(SHORTEST_LEVEL, width - SHORTEST_LEVEL + 1)
        low = np.repeat(starts, len(offsets))
        lows.append(low)
        cuts.append(low + np.tile(offsets, len(starts)))
        highs.append(low + width)
        width //= 2
    return np.concatenate(lows), np.concatenate(cuts), np.concatenate(highs)
