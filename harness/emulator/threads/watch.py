"""Finds elements that one program touches twice with no barrier between, once writing.

Each access that could race has a shadow of the storage, with the number of its latest execution.
"""

from dataclasses import dataclass
from typing import Final

import numpy as np

from kernelgauge.emulator.bounds import Access
from kernelgauge.emulator.footprint import Runs
from kernelgauge.emulator.machine import Frame, Routine
from kernelgauge.emulator.memory import Storage
from kernelgauge.emulator.numerics import bits
from kernelgauge.emulator.races import Use
from kernelgauge.emulator.threads.confirm import Confirmer, Party
from kernelgauge.emulator.threads.pairs import use_of
from kernelgauge.model.findings import Kind
from kernelgauge.ttir import Operation

_NUMBER: Final = np.dtype(np.uint16)
_MOST_EXECUTIONS: Final = 1 << 12  # that are remembered at once
_MOST_LOOKS: Final = 24  # at one pair of accesses in a launch, since its programs are much alike
_LOOKS_AT_ONCE: Final = 4


@dataclass(frozen=True)
class _Execution:
    access: Access
    runs: Runs
    trail_length: int

    def places(self) -> np.ndarray:
        """The program of each run. The first stands for all, where all make the same runs."""
        return self.access.frame.ids[self.access.footprint.programs(self.runs)]

    def rows_of(self, place: int) -> np.ndarray:
        if self.access.footprint.shape[0] == 1:
            return np.arange(len(self.runs.starts) * (place in self.access.frame.ids))
        return (self.places() == place).nonzero()[0]

    def elements(self, rows: np.ndarray) -> np.ndarray:
        return self.runs.starts[rows, None] + np.arange(self.runs.length)

    def side(self, rows: np.ndarray, chosen: np.ndarray) -> Party:
        """`chosen` indexes the flattened `elements` of those rows."""
        footprint, op = self.access.footprint, self.access.op
        run, column = np.divmod(chosen, self.runs.length)
        row = rows[run] if self.runs.rows is None else self.runs.rows[rows[run]]
        axes = list(np.unravel_index(row, footprint.shape))
        if footprint.lane:
            axes[-1], axes[footprint.lane] = axes[footprint.lane], column
        covered = np.prod(footprint.shape[1:]) * footprint.width
        type_ = op.operands[0].type
        return Party(op, axes[1 : len(type_.shape) + 1], bool(covered < type_.size))


class ThreadWatch:
    """For one batch, whose programs are consecutive."""

    def __init__(self, confirmer: Confirmer, ids: np.ndarray) -> None:
        self._confirmer, self._first = confirmer, ids[0]
        self.trail: list[tuple[Routine, np.ndarray]] = []
        self._executions: list[_Execution] = []
        self._shadows: dict[tuple[Storage, Operation], np.ndarray] = {}
        self._ordered = np.zeros(len(ids), _NUMBER)  # the executions before each program's barrier

    def barrier(self, ids: np.ndarray) -> None:
        self._ordered[ids - self._first] = len(self._executions)

    def note(self, use: Use, access: Access, runs: Runs, values: np.ndarray | None) -> None:
        """Check and record an access that is about to happen. `values` is given for a store."""
        storage, op = runs.region.storage, access.op
        if values is not None and op.operands[0].type.shape and not runs.are_disjoint():
            _require_one_value(access, runs, values)
        earlier = self._confirmer.pairs.earlier(storage.parameters)
        if not earlier:
            return
        # The frame's slots would keep every value of the batch alive.
        frame = Frame(access.frame.machine, [], access.frame.ids)
        now = _Execution(Access(op, frame, access.size, access.footprint), runs, len(self.trail))
        for other in earlier.get(op, ()):
            shadow = self._shadows.get((storage, other))
            if shadow is not None and len(shadow) == storage.buffer.nbytes // access.size:
                if self._confirmer.looks[other, op] < _MOST_LOOKS:
                    self._check(now, runs.gather(shadow, _NUMBER), values)
        if any(op in others for others in earlier.values()):
            self._record(now)

    def _record(self, now: _Execution) -> None:
        if len(self._executions) == _MOST_EXECUTIONS:
            self._executions, self._shadows = [], {}
            self._ordered[:] = 0
        self._executions.append(now)
        runs, key = now.runs, (now.runs.region.storage, now.access.op)
        if key not in self._shadows:
            self._shadows[key] = np.zeros(key[0].buffer.nbytes // now.access.size, _NUMBER)
        runs.scatter(self._shadows[key], np.full((1, runs.length), len(self._executions), _NUMBER))

    def _check(self, now: _Execution, seen: np.ndarray, values: np.ndarray | None) -> None:
        if not np.count_nonzero(seen):
            return
        places, runs = now.places(), now.runs
        suspect = seen > self._ordered[places - self._first, None]
        if values is not None and suspect.any():  # to store what is there already is harmless
            suspect &= bits(runs.gather(runs.region.storage.data, values.dtype)) != bits(values)
        rows = np.flatnonzero(suspect.any(1))
        for row in rows[:: -(-len(rows) // _LOOKS_AT_ONCE) or 1]:
            for number in np.unique(seen[row][suspect[row]])[-_LOOKS_AT_ONCE:]:
                self._look(
                    self._executions[number - 1], now, places[row], suspect & (seen == number)
                )

    def _look(self, before: _Execution, now: _Execution, place: int, suspect: np.ndarray) -> None:
        self._confirmer.looks[before.access.op, now.access.op] += 1
        theirs, ours = before.rows_of(place), now.rows_of(place)
        candidates = np.where(suspect[ours], now.elements(ours), -1)
        both, first, second = np.intersect1d(
            before.elements(theirs), candidates, return_indices=True
        )
        if not len(both):
            return
        trail = [routine for routine, ids in self.trail[before.trail_length :] if place in ids]
        at = self._confirmer.racing(before.side(theirs, first), now.side(ours, second), trail)
        if at is not None:
            other = before.access.op
            line = f" at line {other.source.line}" if other.source else ""
            why = (
                f"which another of its threads {use_of(other).value}{line}, with no barrier "
                "between. Put tl.debug_barrier() there"
            )
            run, byte = ours[second[at] // now.runs.length], both[at] * now.access.size
            now.access.frame.machine.report(now.access.fault(Kind.RACE, now.runs, run, byte, why))


def _require_one_value(access: Access, runs: Runs, values: np.ndarray) -> None:
    """Lanes of one store that share an address must agree, since any of them may win."""
    keys = (runs.elements() + access.footprint.programs(runs)[:, None] * runs.high).ravel()
    order = keys.argsort(kind="stable")
    stored = bits(values).ravel()[order]
    clash = (keys[order][1:] == keys[order][:-1]) & (stored[1:] != stored[:-1])
    if clash.any():
        run, column = divmod(int(order[clash.argmax()]), runs.length)
        why = "from several of its lanes, with different values"
        byte = (runs.starts[run] + column) * access.size
        access.frame.machine.report(access.fault(Kind.RACE, runs, run, byte, why))
