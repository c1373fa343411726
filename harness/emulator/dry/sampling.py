"""Picks which programs and which trips of a loop stand for the others."""

import math
from typing import Final

import numpy as np

from kernelgauge.emulator.records import Grid

_GOLDEN: Final = (math.sqrt(5) - 1) / 2
_LEAST_PER_AXIS: Final = 3  # both ends and one between


def strata(lengths: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each length, `count` indices below it and how many each stands for, a row apiece.

    The first and the last stand for themselves. The others lie at irregular places in equal
    stretches between, so that they do not all fall on one column of a flattened grid.
    """
    at = np.arange(count)[:, None]
    edges = np.clip(1 + (at - 1) * (lengths - 2) // (count - 2), 0, None)
    edges[0], edges[-1] = 0, lengths - 1
    weights = np.diff(edges, axis=0, append=lengths[None])
    indices = edges + (weights * (at * _GOLDEN % 1)).astype(np.int64)
    short = lengths <= count
    return np.where(short, np.minimum(at, lengths - 1), indices), np.where(
        short, at < lengths, weights
    )


def sample_grid(grid: Grid, budget: int) -> tuple[np.ndarray, np.ndarray]:
    """About `budget` programs with all corners among them, ascending, and their weights."""
    counts = list(grid)
    while math.prod(counts) > budget and max(counts) > _LEAST_PER_AXIS:
        longest = counts.index(max(counts))
        counts[longest] = max(_LEAST_PER_AXIS, counts[longest] * 3 // 4)
    ids, weights = np.zeros(1, np.int64), np.ones(1)
    for extent, count in zip(grid[::-1], counts[::-1], strict=True):
        places, shares = np.arange(count), np.ones(count)
        if count < extent:
            places, shares = strata(np.array([extent]), count)
        ids, weights = np.add.outer(ids * extent, places).ravel(), np.outer(weights, shares).ravel()
    return ids, weights
