"""Adds up the bytes that the sampled programs move, and scales them to the whole launch."""

from collections import defaultdict

import numpy as np

from kernelgauge.engines.core.footprint import Runs
from kernelgauge.engines.core.traffic import ByteTotals
from kernelgauge.engines.ttir.accesses import TileAccess
from kernelgauge.model.findings import SourceLine


class TrafficLedger(ByteTotals):
    def __init__(self, ids: np.ndarray) -> None:
        super().__init__()
        self._ids = ids  # of the sampled programs
        # These are the programs whose own repeats are measured.
        self._probes = np.unique(ids[[0, len(ids) // 2, -1]]).tolist()
        self.by_program = np.zeros(len(ids))  # each with those that it stands for
        self.by_line: dict[SourceLine, float] = defaultdict(float)

    def add(self, access: TileAccess, runs: Runs, weights: np.ndarray, is_known: bool) -> None:
        """Count an access. `weights` holds how many real accesses each program's one represents."""
        nbytes, shared = runs.length * access.size, access.footprint.shape[0] == 1
        rows = access.footprint.programs(runs)
        ids = access.frame.ids
        counts = len(rows) if shared else np.bincount(rows, minlength=len(ids))
        requested = nbytes * counts * weights
        self.by_program[self._ids.searchsorted(ids)] += requested
        self.requested[runs.region] += requested.sum()
        if access.op.source is not None:
            self.by_line[access.op.source] += float(requested.sum())
        if not is_known:
            return
        for probe in self._probes:
            row = ids.searchsorted(probe)
            if row < len(ids) and ids[row] == probe and weights[row]:
                starts = (runs.starts if shared else runs.starts[rows == row]) * access.size
                self.spans[runs.region.storage, probe].append(np.array([starts, starts + nbytes]))
