"""Picks which programs and which trips of a loop stand for the others."""

import math
from typing import Final

import numpy as np

from kernelgauge.engines.core.records import Grid

_GOLDEN: Final = (math.sqrt(5) - 1) / 2
_LEAST_PER_AXIS: Final = 4  # both ends and a pair between
_STANDARD_ERRORS: Final = 3  # in the bound on an estimate's error


def strata(lengths: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Stratified sampling: `count` indices below each length, with weights. `count` is even.

    The first and the last index have a weight of one. The others lie at irregular places in strata
    of equal size, so that they do not all fall in one column of a flattened grid. The second half
    mirrors the first, which makes the estimate exact for work that grows linearly, as in causal
    attention.
    """
    half, at = count // 2, np.arange(count)[:, None]
    edges = 1 + (at[: half + 1] - 1) * (lengths // 2 - 1) // (half - 1)
    edges[0] = 0
    widths = np.diff(edges, axis=0)
    lower = edges[:-1] + (widths * (at[:half] * _GOLDEN % 1)).astype(np.int64)
    shares = widths + (at[:half] == half - 1) * (lengths % 2 / 2)
    indices, weights = np.r_[lower, lengths - 1 - lower[::-1]], np.r_[shares, shares[::-1]]
    short = lengths <= count
    return np.where(short, np.minimum(at, lengths - 1), indices), np.where(
        short, at < lengths, weights
    )


def ends(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `strata`, with only the first and the last index."""
    return np.array([0 * lengths, lengths - 1]), np.ones((2, len(lengths)))


class GridSample:
    """About `budget` programs of a grid, with all its corners among them."""

    def __init__(self, grid: Grid, budget: int) -> None:
        counts = list(grid)
        while math.prod(counts) > budget and max(counts) > _LEAST_PER_AXIS:
            longest = counts.index(max(counts))
            counts[longest] = max(_LEAST_PER_AXIS, counts[longest] * 3 // 8 * 2)
        self.ids = np.zeros(1, np.int64)  # ascending
        self.weights = np.ones(1)  # how many programs each one stands for
        self._axes = []  # the places and weights along each, slowest first
        for extent, count in zip(grid[::-1], counts[::-1], strict=True):
            places, shares = np.arange(count), np.ones(count)
            if count < extent:
                places, shares = strata(np.array([extent]), count)
            self._axes.append((places.ravel(), shares.ravel()))
            self.ids = np.add.outer(self.ids * extent, places).ravel()
            self.weights = np.outer(self.weights, shares).ravel()

    def error_of(self, weighted: np.ndarray) -> float:
        """How far the sum of a weighted figure of each program may be off, as a share of it.

        Along each sampled axis, the scatter of the inner programs about a straight line gives a
        standard error. The line itself adds none, as the sample is mirrored.
        """
        if not weighted.any():
            return 0.0
        table = weighted.reshape([len(places) for places, _ in self._axes])
        variance = 0.0
        for axis, (places, shares) in enumerate(self._axes):
            if len(places) <= _LEAST_PER_AXIS or (shares == 1).all():
                continue
            values = np.moveaxis(table, axis, 0).reshape(len(places), -1).sum(axis=1) / shares
            line = np.polynomial.Polynomial.fit(places[1:-1], values[1:-1], 1)
            squares = ((values - line(places))[1:-1] ** 2).sum()
            variance += squares / (len(places) - 4) * (shares * (shares - 1)).sum()
        return _STANDARD_ERRORS * math.sqrt(variance) / float(weighted.sum())
