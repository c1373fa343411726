"""Adds up the bytes that the sampled programs move, and scales them to the whole launch."""

import math
from collections import Counter, defaultdict
from typing import Final

import numpy as np

from kernelgauge.engines.core.footprint import Runs
from kernelgauge.engines.core.memory import Region, Storage
from kernelgauge.engines.core.records import Traffic
from kernelgauge.engines.ttir.accesses import TileAccess
from kernelgauge.model.findings import SourceLine

THROUGH_TABLES: Final = "(pointer tables)"


class TrafficLedger:
    """The bytes that go one way: loaded, or stored."""

    def __init__(self, ids: np.ndarray) -> None:
        self._ids = ids  # of the sampled programs
        # These are the programs whose own repeats are measured.
        self._probes = np.unique(ids[[0, len(ids) // 2, -1]]).tolist()
        self.by_program = np.zeros(len(ids))  # each with those that it stands for
        self.by_line: dict[SourceLine, float] = defaultdict(float)
        self._requested: dict[Region, float] = defaultdict(float)
        self._spans: dict[tuple[Storage, int], list[np.ndarray]] = defaultdict(list)

    def add(self, access: TileAccess, runs: Runs, weights: np.ndarray, is_known: bool) -> None:
        """Count an access. `weights` holds how many real accesses each program's one represents."""
        nbytes, shared = runs.length * access.size, access.footprint.shape[0] == 1
        rows = access.footprint.programs(runs)
        ids = access.frame.ids
        counts = len(rows) if shared else np.bincount(rows, minlength=len(ids))
        requested = nbytes * counts * weights
        self.by_program[self._ids.searchsorted(ids)] += requested
        self._requested[runs.region] += requested.sum()
        if access.op.source is not None:
            self.by_line[access.op.source] += float(requested.sum())
        if not is_known:
            return
        for probe in self._probes:
            row = ids.searchsorted(probe)
            if row < len(ids) and ids[row] == probe and weights[row]:
                starts = (runs.starts if shared else runs.starts[rows == row]) * access.size
                self._spans[runs.region.storage, probe].append(np.array([starts, starts + nbytes]))

    def _repeated_shares(self) -> dict[Storage, float]:
        total: Counter[Storage] = Counter()
        repeated: Counter[Storage] = Counter()
        for (storage, _), spans in self._spans.items():
            starts, ends = np.sort(np.concatenate(spans, axis=1), axis=1)
            total[storage] += int((ends - starts).sum())
            repeated[storage] += int((ends[:-1] - starts[1:]).clip(0).sum())
        return {storage: repeated[storage] / total[storage] for storage in +total}

    def totals(self, arguments: set[Region]) -> dict[str, tuple[int, int, int]]:
        """By name: the bytes requested, the distinct ones, and those that a program repeats."""
        shares = self._repeated_shares()
        totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
        for region, requested in self._requested.items():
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


def traffic(
    loads: TrafficLedger, stores: TrafficLedger, arguments: list[Region]
) -> dict[str, Traffic]:
    read, written = loads.totals(set(arguments)), stores.totals(set(arguments))
    result = {}
    for name in dict.fromkeys([*(region.name for region in arguments), *read, *written]):
        (r, distinct_r, again_r), (w, distinct_w, again_w) = (
            side.get(name, (0, 0, 0)) for side in (read, written)
        )
        result[name] = Traffic(r, w, distinct_r, distinct_w, again_r, again_w)
    return result
