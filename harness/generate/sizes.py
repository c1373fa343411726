"""Sizes, biased to where kernels go wrong."""

import random
from collections.abc import Iterable
from functools import cache
from typing import Final

from kernelgauge.model.gpus import MULTIPROCESSOR_COUNTS
from kernelgauge.model.options import Size

_PRIMES: Final = (3, 5, 7, 11, 13, 23, 37, 53, 97, 193, 389, 769, 1543, 3079, 6151, 12289, 24593)


def around(size: Size, marks: Iterable[int]) -> list[int]:
    """The sizes in range that lie on each mark, or next to it on either side."""
    step = size.multiple_of
    near = {mark - mark % step + side * step for mark in marks for side in (-1, 0, 1)}
    return sorted(n for n in near if size.low <= n <= size.high)


@cache
def edges(size: Size) -> list[int]:
    """0, 1, the two ends, primes, and either side of each power of two and each GPU's SM count.

    A persistent kernel splits its rows by the number of SMs.
    """
    powers = [1 << bit for bit in range(size.high.bit_length() + 1)]
    primes = [
        n * size.multiple_of for n in _PRIMES if size.low <= n * size.multiple_of <= size.high
    ]
    marks = [size.low, size.high, *powers, *MULTIPROCESSOR_COUNTS, *size.multiprocessors]
    return sorted({*around(size, marks), *primes})


def draw_size(size: Size, rng: random.Random) -> int:
    """Two draws in three are edges."""
    anywhere = range(size.low, size.high + 1, size.multiple_of)
    return rng.choice(edges(size) if rng.random() < 2 / 3 else anywhere)
