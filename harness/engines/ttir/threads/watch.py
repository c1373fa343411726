"""Finds elements that one program touches twice with no barrier between, once writing.

Each access that could race has a shadow of the storage, with the number of its latest execution.
Every suspect is examined, in all the programs of a batch at once.
"""

import heapq
from typing import Final

import numpy as np

from kernelgauge.engines.core.footprint import Runs
from kernelgauge.engines.core.memory import Storage
from kernelgauge.engines.core.numerics import bits
from kernelgauge.engines.core.races import Use
from kernelgauge.engines.ttir.accesses import TileAccess
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.machine import Routine
from kernelgauge.engines.ttir.threads.confirm import Confirmer, Entries
from kernelgauge.engines.ttir.threads.executions import Execution, meetings
from kernelgauge.engines.ttir.threads.pairs import use_of
from kernelgauge.model.findings import Kind

# Beyond this many bytes a batch forgets its oldest executions. A suspect among those is a gap.
_MOST_BYTES: Final = 1 << 28
_BYTES_PER_EXECUTION: Final = 1024
_BYTES_PER_RUN: Final = 16
_MOST_SORTED_LANES: Final = 1 << 22  # of the executions that keep theirs for the next look
# The budget, for each execution, of looks at earlier ones whose entries in the shadow it replaced.
# More would take quadratic time.
_HIDDEN_LOOKS: Final = 64


class ThreadWatch:
    """Finds suspected races in one batch, whose programs are consecutive."""

    def __init__(self, confirmer: Confirmer, ids: np.ndarray) -> None:
        self._confirmer, self._first, self._programs = confirmer, ids[0], len(ids)
        self.trail: list[tuple[Routine, np.ndarray]] = []
        self._entries: dict[Routine, np.ndarray] = {}
        self._entries_time = 0  # how much of the trail is in `_entries`
        self._executions: dict[int, Execution] = {}  # by number, from 1
        self._count = self._forgotten = self._bytes = self._hidden_looks = 0
        self._sorted: set[Execution] = set()
        self._sorted_lanes = 0
        self._shadows: dict[tuple[Storage, Operation], np.ndarray] = {}
        self._extents: dict[tuple[Storage, Operation], tuple[int, int]] = {}  # touched so far
        self._latest: dict[tuple[Storage, Operation], Execution] = {}
        self._ordered = np.zeros(len(ids), np.uint32)  # executions before each program's barrier

    def barrier(self, ids: np.ndarray) -> None:
        self._ordered[ids - self._first] = self._count

    def note(self, use: Use, access: TileAccess, runs: Runs, values: np.ndarray | None) -> None:
        """Check and record an access that is about to happen. `values` is given for a store."""
        storage, op = runs.region.storage, access.op
        if values is not None and op.operands[0].type.shape and not runs.are_disjoint():
            _require_one_value(access, runs, values)
        earlier = self._confirmer.pairs.earlier(storage.parameters)
        if not earlier:
            return
        now = Execution(op, access.footprint, runs, access.frame.ids - self._first, len(self.trail))
        for other in earlier.get(op, ()):
            shadow = self._shadows.get((storage, other))
            if shadow is None or len(shadow) != storage.buffer.nbytes // access.size:
                continue
            low, high = self._extents[storage, other]
            is_apart = runs.high <= low or high <= runs.low
            if not (is_apart or self._only_updates(self._latest[storage, other], now)):
                self._check(access, now, runs.gather(shadow, shadow.dtype), values)
        if op in self._confirmer.pairs.followed(storage.parameters):
            self._record(use, now, access.size)

    def _only_updates(self, latest: Execution, now: Execution) -> bool:
        """Dismiss a tile that is updated in place, the commonest suspect, without the shadow."""
        return (
            not latest.hides
            and self._confirmer.pairs.is_update(latest.op, now.op)
            and now.repeats(latest)
            and now.runs.are_disjoint()
        )

    def _record(self, use: Use, now: Execution, size: int) -> None:
        runs, key = now.runs, (now.runs.region.storage, now.op)
        self._count += 1
        shadow = self._shadows.get(key)
        if shadow is None:
            shadow = np.zeros(key[0].buffer.nbytes // size, np.uint16)
        low, high = self._extents.get(key, (runs.high, runs.low))
        self._extents[key] = min(low, runs.low), max(high, runs.high)
        # A store has already been checked against the executions whose entries it replaces.
        if use is not Use.WRITE and key in self._latest and low < runs.high and runs.low < high:
            now.hides = self._hidden_by(now, runs.gather(shadow, shadow.dtype))
        if self._count >> 8 * shadow.itemsize:
            shadow = shadow.astype(np.uint32)
        runs.scatter(shadow, np.full((1, runs.length), self._count, shadow.dtype))
        self._shadows[key] = shadow
        self._executions[self._count] = self._latest[key] = now
        self._bytes += _bytes_of(now)
        while self._bytes > _MOST_BYTES:
            self._forgotten += 1
            self._bytes -= _bytes_of(self._executions.pop(self._forgotten))

    def _hidden_by(self, now: Execution, seen: np.ndarray) -> tuple[int, ...]:
        """An execution that `now` repeats is left out: what races with it races with `now`."""
        if not np.count_nonzero(seen):
            return ()
        hidden: set[int] = set()
        for number in _distinct(seen[self._unordered(now, seen)]):
            before = self._executions.get(number)
            hidden.update(before.hides if before and now.repeats(before) else [number])
        return tuple(hidden)

    def _unordered(self, now: Execution, seen: np.ndarray) -> np.ndarray:
        """Which of those executions came after the last explicit barrier of the run's program."""
        ordered = self._ordered[now.programs]
        if now.footprint.shape[0] == 1 or ordered.min() == ordered.max():
            return seen > int(ordered.min())
        return seen > ordered[now.footprint.programs(now.runs), None]

    def _check(
        self, access: TileAccess, now: Execution, seen: np.ndarray, values: np.ndarray | None
    ) -> None:
        if not np.count_nonzero(seen):
            return
        runs, suspect = now.runs, self._unordered(now, seen)
        if values is not None and suspect.any():  # to store what is there already is harmless
            suspect &= bits(runs.gather(runs.region.storage.data, values.dtype)) != bits(values)
        met = set(_distinct(seen[suspect]))
        waiting = sorted(-number for number in met)  # a heap, with the newest on top
        settled: int | None = None
        while waiting:
            number = -heapq.heappop(waiting)
            before = self._executions.get(number)
            if before is None:
                self._confirmer.has_gaps = True
            elif self._look(access, before, number, now, suspect) and before.hides:
                settled = self._settled(now, suspect) if settled is None else settled
                for hidden in before.hides:
                    if hidden > settled and hidden not in met and self._may_look_behind():
                        met.add(hidden)
                        heapq.heappush(waiting, -hidden)

    def _settled(self, now: Execution, suspect: np.ndarray) -> int:
        """The executions up to this one were checked when the same store last wrote there."""
        shadow = self._shadows.get((now.runs.region.storage, now.op))
        if shadow is None or use_of(now.op) is not Use.WRITE:
            return 0
        return int(now.runs.gather(shadow, shadow.dtype)[suspect].min())

    def _may_look_behind(self) -> bool:
        self._hidden_looks += 1
        if self._hidden_looks > _HIDDEN_LOOKS * self._count:
            self._confirmer.has_gaps = True
            return False
        return True

    def _look(
        self,
        access: TileAccess,
        before: Execution,
        number: int,
        now: Execution,
        suspect: np.ndarray,
    ) -> bool:
        """Report a race between the two. Return whether those that `before` hides could race."""
        confirmer = self._confirmer
        if now.repeats(before) and now.runs.are_disjoint():
            if confirmer.is_safe_in_place(before, now):
                return True
        is_open, entries = self._ordered < number, self._entries_so_far()
        if confirmer.has_compiled:
            is_open &= ~confirmer.ordered(before, now, entries, self._programs)
        if not is_open[now.programs].any():
            return False
        self._keep_sorted(before, now)
        met = meetings(before, now, suspect, is_open)
        if not len(met.programs):
            return False
        at = confirmer.racing(before, now, met, entries, self._programs)
        if at is not None:
            line = f" at line {before.op.source.line}" if before.op.source else ""
            why = (
                f"which another of its threads {use_of(before.op).value}{line}, with no barrier "
                "between. Put tl.debug_barrier() there"
            )
            run, column = divmod(int(met.cells[at]), now.runs.length)
            byte = (now.runs.starts[run] + column) * access.size
            access.frame.machine.report(access.fault(Kind.RACE, now.runs, run, byte, why))
        return at is None

    def _keep_sorted(self, *executions: Execution) -> None:
        """An execution's sorted lanes take far more memory than its runs, so few are kept."""
        if self._sorted_lanes > _MOST_SORTED_LANES:
            for execution in self._sorted:
                del execution.lanes
            self._sorted, self._sorted_lanes = set(), 0
        for execution in set(executions) - self._sorted:
            self._sorted.add(execution)
            self._sorted_lanes += len(execution.lanes.keys)

    def _entries_so_far(self) -> Entries:
        for time in range(self._entries_time, len(self.trail)):
            routine, ids = self.trail[time]
            if routine not in self._entries:
                self._entries[routine] = np.full((2, self._programs), -1)
            times = self._entries[routine]
            programs = slice(None) if len(ids) == self._programs else ids - self._first
            times[1, programs] = times[0, programs]
            times[0, programs] = time
        self._entries_time = len(self.trail)
        return self._entries


def _bytes_of(execution: Execution) -> int:
    return _BYTES_PER_EXECUTION + _BYTES_PER_RUN * len(execution.runs.starts)


def _distinct(numbers: np.ndarray) -> list[int]:
    if not len(numbers):
        return []
    least = int(numbers.min())
    return [least] if least == numbers.max() else np.unique(numbers).tolist()


def _require_one_value(access: TileAccess, runs: Runs, values: np.ndarray) -> None:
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
