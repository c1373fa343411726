"""Values on which a quantiser has to break a tie, which random floats almost never are.

Each grid is scaled by a power of two, so that its largest value lies between 4 and 8. That is how
a quantiser with a scale from `floor(log2(amax))` sees a block whose `amax` lies there too. One that
divides `amax` by its grid's largest value has a power of two for its scale only if `amax` is that
very value. So every 16 columns hold such a top, and no larger magnitude.
"""

import math
from typing import Final

import numpy as np
from numpy.typing import NDArray

from kernelgauge.generate import float4

Array = NDArray[np.float64]

_LEAST_BLOCK: Final = 16  # Larger blocks, and whole rows, are made of these.
_TOPS: Final = (6.0, 7.0, 127 / 16)  # of e2m1; of int4, e4m3 (448) and e5m2 (57344); of int8


def _float8_grid(mantissa_bits: int, binades: int) -> Array:
    """The magnitudes of a format with that many binades of normal values, the last from 4 to 8."""
    fractions = np.arange(1 << mantissa_bits) / (1 << mantissa_bits)
    starts = 4.0 / 2.0 ** np.arange(binades)[::-1]
    return np.append(starts[0] * fractions, np.outer(starts, 1 + fractions))


_GRIDS: Final = (
    np.array(float4.MAGNITUDES),
    _float8_grid(3, 15),  # e4m3
    _float8_grid(2, 30),  # e5m2
    np.arange(128) / 16,  # int8
    np.arange(8.0),  # int4
)
_MIDPOINTS: Final = tuple((grid[:-1] + grid[1:]) / 2 for grid in _GRIDS)


def _fitted(exponent: int, top: float, low: float, high: float) -> int:
    """The nearest exponent that brings `top` into the range, with either sign, if any does."""
    least, most = max(low, -high), max(high, -low)
    if least > 0:
        exponent = max(exponent, math.ceil(math.log2(least / top)))
    return min(exponent, math.floor(math.log2(most / top))) if most > 0 else exponent


def _signed(sizes: Array, low: float, high: float) -> Array:
    both = np.concatenate([sizes, -sizes])
    return both[(low <= both) & (both <= high)]


def _places_of_tops(rng: np.random.Generator, shape: tuple[int, int]) -> NDArray[np.bool_]:
    """Diagonals, so that a block of a column has a top as a block of a row does."""
    rows, cols = shape
    column, shift = np.arange(cols), np.arange(rows)[:, None] + rng.integers(_LEAST_BLOCK)
    width = np.minimum(_LEAST_BLOCK, cols - column // _LEAST_BLOCK * _LEAST_BLOCK)
    return column % _LEAST_BLOCK == shift % width


def _under_top(
    rng: np.random.Generator, shape: tuple[int, int], top: float, scale: float, *bounds: float
) -> Array:
    """Midpoints of every grid in equal shares. Where the range has none, its ends stand in."""
    pools = [_signed(sizes[sizes < top] * scale, *bounds) for sizes in _MIDPOINTS]
    pools = [pool for pool in pools if len(pool)] or [np.array(bounds)]
    values, grid = np.empty(shape), rng.integers(len(pools), size=shape)
    for number, pool in enumerate(pools):
        chosen = grid == number
        values[chosen] = rng.choice(pool, np.count_nonzero(chosen))
    tops = _signed(np.array([top * scale]), *bounds)
    if len(tops):
        places = _places_of_tops(rng, shape)
        values[places] = rng.choice(tops, np.count_nonzero(places))
    return values


def midpoints(rng: np.random.Generator, shape: tuple[int, int], low: float, high: float) -> Array:
    """Rows that all have one top, or that take the tops in turn.

    In turn, the later tops are made smaller, so that the first sets the scale of a tile of rows.
    """
    tops = rng.permutation(_TOPS)[: 1 if rng.random() < 0.4 else len(_TOPS)]
    values, exponent = np.empty(shape), int(rng.integers(-3, 5))
    for first, top in enumerate(tops):
        exponent = _fitted(exponent, top, low, high)
        rows = values[first :: len(tops)]
        rows[:] = _under_top(rng, (len(rows), shape[1]), top, 2.0**exponent, low, high)
        exponent -= 1
    return values
