"""Adds up the bytes that a survey has seen, by argument."""

import math
from collections import Counter, defaultdict
from typing import Final

import numpy as np

from kernelgauge.engines.core.memory import Region, Storage
from kernelgauge.engines.core.records import Traffic

THROUGH_TABLES: Final = "(pointer tables)"
INT32_MAX: Final = 2**31 - 1


def is_huge(region: Region, size: int | None = None) -> bool:
    """Whether some element lies beyond the reach of an int32 offset."""
    return region.high - region.low > (INT32_MAX + 1) * (size or region.pointer.itemsize)


class ByteTotals:
    """The bytes that go one way: loaded, or stored."""

    def __init__(self) -> None:
        self.requested: dict[Region, float] = defaultdict(float)
        # For each program whose repeats are measured: arrays of starts, above their ends.
        self.spans: dict[tuple[Storage, int], list[np.ndarray]] = defaultdict(list)

    def _repeated_shares(self) -> dict[Storage, float]:
        total: Counter[Storage] = Counter()
        repeated: Counter[Storage] = Counter()
        for (storage, _), spans in self.spans.items():
            starts, ends = np.sort(np.concatenate(spans, axis=1), axis=1)
            total[storage] += int((ends - starts).sum())
            repeated[storage] += int((ends[:-1] - starts[1:]).clip(0).sum())
        return {storage: repeated[storage] / total[storage] for storage in +total}

    def totals(self, arguments: set[Region]) -> dict[str, tuple[int, int, int]]:
        """By name: the bytes requested, the distinct ones, and those that a program repeats."""
        shares = self._repeated_shares()
        totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
        for region, requested in self.requested.items():
            repeated = requested * shares.get(region.storage, 0)
            # Traffic through a pointer table is not capped at the tensor's size, because that
            # tensor also represents those that no sampled program reached.
            name, limit = (
                (region.name, _nbytes(region))
                if region in arguments
                else (THROUGH_TABLES, math.inf)
            )
            totals[name] += requested, min(requested - repeated, limit), repeated
        return {name: (round(a), round(b), round(c)) for name, (a, b, c) in totals.items()}


def _nbytes(region: Region) -> int:
    pointer = region.pointer
    lengths = (n for n, stride in zip(pointer.shape, pointer.strides, strict=True) if stride)
    return min(math.prod(lengths) * pointer.itemsize, region.high - region.low)


def traffic(loads: ByteTotals, stores: ByteTotals, arguments: list[Region]) -> dict[str, Traffic]:
    read, written = loads.totals(set(arguments)), stores.totals(set(arguments))
    result = {}
    for name in dict.fromkeys([*(region.name for region in arguments), *read, *written]):
        (r, distinct_r, again_r), (w, distinct_w, again_w) = (
            side.get(name, (0, 0, 0)) for side in (read, written)
        )
        result[name] = Traffic(r, w, distinct_r, distinct_w, again_r, again_w)
    return result
