"""Finds two programs that touch one element, one of them writing, with nothing to order them.

Shadow memory holds, for each element, a token for who last read, wrote or atomically updated it.
The token is a program, or an epoch of one if programs synchronise (see `ordering`), and it is
negated if others made the same kind of access. Accesses are only logged until they begin to
overlap, so most kernels never need the shadow memory.
"""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Final

import numpy as np

from kernelgauge.engines.core.arrays import spread
from kernelgauge.engines.core.bounds import Access
from kernelgauge.engines.core.footprint import Runs
from kernelgauge.engines.core.memory import Storage
from kernelgauge.engines.core.numerics import bits
from kernelgauge.engines.core.state import LaunchState
from kernelgauge.model.findings import Kind, SourceLine

_MOST_DEFERRED_RUNS: Final = 1 << 19  # bounds the memory that waiting entries hold
_ENTRY_RUNS: Final = 64  # the fixed memory cost of a logged access, counted in runs
_RECENT: Final = 8  # entries that are compared one by one; older ones only by their joint range


class Use(Enum):
    READ = "reads"
    WRITE = "writes"
    ATOMIC = "atomically updates"


CONFLICTS: Final = {
    Use.READ: (Use.WRITE, Use.ATOMIC),
    Use.WRITE: (Use.WRITE, Use.READ, Use.ATOMIC),
    Use.ATOMIC: (Use.WRITE, Use.READ),
}


@dataclass(slots=True, eq=False)
class _BareBatch:
    machine: LaunchState
    ids: np.ndarray


@dataclass(slots=True, eq=False)
class _LoggedAccess:
    use: Use
    access: Access
    runs: Runs
    epoch: int  # 0 unless programs synchronise

    @property
    def is_shared(self) -> bool:
        """Whether each run is made by all the programs of the batch."""
        return self.access.footprint.shape[0] < len(self.access.frame.ids)

    def tokens(self, dtype: np.dtype) -> np.ndarray:
        ids = self.access.frame.ids
        if self.epoch or self.access.footprint.shape[0] == 1:
            token = self.epoch or int(ids[0]) + 1
            return np.array([[-token if self.is_shared else token]], dtype)
        return (self.places() + 1).astype(dtype)

    def places(self) -> np.ndarray:
        """The programs that make each run: a row for each, or one row for all."""
        ids = self.access.frame.ids
        return ids[None] if self.is_shared else ids[self.access.footprint.programs(self.runs), None]

    def is_private(self) -> bool:
        """Whether no two programs touch the same element within this access."""
        alone = len(self.access.frame.ids) == 1
        return alone or (not self.is_shared and self.runs.are_disjoint())

    def mirrors(self, other: "_LoggedAccess") -> bool:
        """Whether the same programs make the same runs in both, as in an update in place."""
        mine, theirs = self.access, other.access
        return (
            mine.frame.ids is theirs.frame.ids
            and (mine.size, mine.footprint.shape) == (theirs.size, theirs.footprint.shape)
            and self.runs.length == other.runs.length
            and _equal(self.runs.starts, other.runs.starts)
            and _equal(self.runs.rows, other.runs.rows)
        )


def _equal(a: np.ndarray | None, b: np.ndarray | None) -> bool:
    return a is b or (a is not None and b is not None and a.tobytes() == b.tobytes())


class Tracker:
    """Records the accesses to one storage during one launch, and checks each new one."""

    def __init__(self, storage: Storage, machine: LaunchState) -> None:
        self._storage = storage
        self._machine = machine
        self._lines: dict[Use, dict[SourceLine | None, None]] = {use: {} for use in Use}
        self._deferred: list[_LoggedAccess] | None = []
        self._deferred_runs = 0
        self._older: dict[Use, tuple[int, int]] = {}  # byte ranges of all but the recent entries
        self._shadows: dict[Use, np.ndarray] = {}
        self._has_written = np.zeros(math.prod(machine.grid), bool)  # by program
        self._grain = 8  # bytes that one token stands for
        small = machine.ordering is None and math.prod(machine.grid) <= np.iinfo(np.int16).max
        self._dtype = np.dtype(np.int16 if small else np.int32)

    def note(self, use: Use, access: Access, runs: Runs, values: np.ndarray | None = None) -> None:
        """Check and record an access that is about to happen. `values` is given for a write."""
        ordering = self._machine.ordering
        entry = _LoggedAccess(use, access, runs, ordering.clock.epoch if ordering else 0)
        self._lines[use][access.op.source] = None
        if self._deferred is not None:
            if self._is_clear(entry, self._deferred):
                self._defer(entry, self._deferred)
                return
            deferred, self._deferred = self._deferred, None
            for earlier in deferred:
                self._record(earlier, self._in_grains(earlier))
        grains = self._in_grains(entry)
        joined = self._check(entry, grains, values)
        self._record(entry, grains, values, joined)

    def _is_clear(self, entry: _LoggedAccess, deferred: list[_LoggedAccess]) -> bool:
        """Whether a cheap test of ranges rules out a conflict with another program's access."""
        if self._deferred_runs > _MOST_DEFERRED_RUNS:
            return False
        conflicts = CONFLICTS[entry.use]
        low, high = entry.runs.low * entry.access.size, entry.runs.high * entry.access.size
        for use, (first, end) in self._older.items():
            if use in conflicts and low < end and first < high:
                return False
        needs_privacy = entry.use is Use.WRITE
        for other in deferred[-_RECENT:]:
            size = other.access.size
            if (
                other.use in conflicts
                and low < other.runs.high * size
                and other.runs.low * size < high
            ):
                if not entry.mirrors(other):
                    return False
                needs_privacy = True
        return not needs_privacy or entry.is_private()

    def _defer(self, entry: _LoggedAccess, deferred: list[_LoggedAccess]) -> None:
        # The engine's own batch would keep all of its values alive.
        access = entry.access
        batch = _BareBatch(self._machine, access.frame.ids)
        entry.access = Access(access.op, batch, access.size, access.footprint)
        deferred.append(entry)
        self._deferred_runs += len(entry.runs.starts) + _ENTRY_RUNS
        if len(deferred) > _RECENT:
            old = deferred[-_RECENT - 1]
            low, high = old.runs.low * old.access.size, old.runs.high * old.access.size
            first, end = self._older.get(old.use, (low, high))
            self._older[old.use] = min(first, low), max(end, high)

    def _in_grains(self, entry: _LoggedAccess) -> Runs:
        size, runs = entry.access.size, entry.runs
        if size < self._grain:
            self._shadows = {use: self._refined(old, size) for use, old in self._shadows.items()}
            self._grain = size
        ratio = size // self._grain
        if ratio == 1:
            return runs
        return Runs(runs.region, runs.starts * ratio, runs.length * ratio, runs.rows)

    def _blank(self, grain: int) -> np.ndarray:
        return np.zeros(self._storage.buffer.nbytes // grain, self._dtype)

    def _refined(self, shadow: np.ndarray, grain: int) -> np.ndarray:
        finer, repeats = self._blank(grain), self._grain // grain
        finer[: len(shadow) * repeats] = shadow.repeat(repeats)
        return finer

    def _concurrent(self, seen: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Where `seen` holds the token of another program that is not ordered before this one."""
        if self._machine.ordering is not None:
            return self._machine.ordering.unordered(np.abs(seen))
        return (seen != 0) & ((seen != tokens) | (tokens < 0))

    def _check(
        self, entry: _LoggedAccess, grains: Runs, values: np.ndarray | None
    ) -> np.ndarray | None:
        """Raise on a race. For a write, return where another program wrote the same value."""
        tokens, joined = entry.tokens(self._dtype), None
        for use in CONFLICTS[entry.use]:
            if use not in self._shadows:
                continue
            seen = grains.gather(self._shadows[use], self._dtype)
            if not np.count_nonzero(seen):
                continue
            clash = self._concurrent(seen, tokens)
            if entry.use is Use.READ and use is Use.WRITE:
                # If several wrote one value, each of them may read it back.
                clash &= (seen > 0) | ~self._has_written[entry.places()].all(1, keepdims=True)
            if values is not None and use is not Use.ATOMIC and np.count_nonzero(clash):
                joined = clash if use is Use.WRITE else joined
                old = entry.runs.gather(self._storage.data, values.dtype)
                clash = clash & self._differs(old, values, grains)
            if np.count_nonzero(clash):
                self._report(entry, grains, use, clash, seen)
        return joined

    def _differs(self, a: np.ndarray, b: np.ndarray, grains: Runs) -> np.ndarray:
        return (bits(a) != bits(b)).repeat(grains.length // a.shape[1], axis=1)

    def _record(
        self,
        entry: _LoggedAccess,
        grains: Runs,
        values: np.ndarray | None = None,
        joined: np.ndarray | None = None,
    ) -> None:
        tokens, shape = entry.tokens(self._dtype), (len(grains.starts), grains.length)
        if entry.use is Use.WRITE:
            self._has_written[entry.places()] = True
        if entry.use not in self._shadows:
            self._shadows[entry.use] = self._blank(self._grain)
        elif entry.use is not Use.WRITE and not entry.epoch:
            joined = self._concurrent(grains.gather(self._shadows[entry.use], self._dtype), tokens)
        shadow = self._shadows[entry.use]
        new = spread(tokens, shape)
        if joined is not None and np.count_nonzero(joined):
            new = np.where(joined, -np.abs(tokens), tokens)
        grains.scatter(shadow, new)
        if tokens.size == 1 or grains.are_disjoint():
            return
        winners = grains.gather(shadow, self._dtype)
        met = np.abs(winners) != tokens
        if values is not None:
            entry.runs.scatter(self._storage.data, values)
            kept = entry.runs.gather(self._storage.data, values.dtype)
            clash = met & self._differs(kept, values, grains)
            if np.count_nonzero(clash):
                self._report(entry, grains, Use.WRITE, clash, np.abs(winners))
        run, column = met.nonzero()
        shadow[grains.starts[run] + column] = -np.abs(winners[met])

    def _report(
        self, entry: _LoggedAccess, grains: Runs, use: Use, clash: np.ndarray, seen: np.ndarray
    ) -> None:
        machine = self._machine
        run, grain = grains.first(clash)
        token = abs(seen.item(int(clash.argmax())))
        place = machine.ordering.places[token] if machine.ordering else token - 1
        other = f"program {machine.program(place)}"
        if place == entry.access.place(entry.runs, run):
            other = "another program"
        lines = " or ".join(str(line.line) for line in self._lines[use] if line)
        why = f"which {other} {use.value}"
        if entry.use is Use.WRITE and use is Use.WRITE:
            why += " with another value"
        if lines:
            why += f" at line {lines}"
        why += ", and nothing orders the two"
        machine.report(entry.access.fault(Kind.RACE, entry.runs, run, grain * self._grain, why))


def track(use: Use, access: Access, runs: Runs, values: np.ndarray | None = None) -> None:
    """Check and record an access that is about to happen, if a race on its storage is possible."""
    storage, machine = runs.region.storage, access.frame.machine
    if not storage.written or (machine.ordering is not None and machine.ordering.exhausted):
        return
    if storage not in machine.trackers:
        machine.trackers[storage] = Tracker(storage, machine)
    machine.trackers[storage].note(use, access, runs, values)
