"""Finds work on two streams that touches the same memory with no wait between.

Each stream has a vector clock: for every stream, the last piece of its work that it has waited for.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch

from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind, SourceLine

Clock = dict[int, int]
OUTSIDE_BACKWARD = -1


@dataclass(frozen=True)
class MemoryUse:
    """What one operator or launch does to one storage."""

    storage: torch.UntypedStorage
    mark: Callable[[np.ndarray], object]  # sets the bytes that it touches, in a mask of them all
    writes: bool
    is_atomic: bool = False
    source: SourceLine | None = None


@dataclass(frozen=True)
class _Work:
    name: str
    source: SourceLine | None
    tick: int
    task: int  # the backward pass that it is part of
    mark: Callable[[np.ndarray], object]
    nbytes: int
    writes: bool
    is_atomic: bool = False

    @cached_property
    def _mask(self) -> np.ndarray:
        self.mark(mask := np.zeros(self.nbytes, bool))
        return mask

    def conflicts_with(self, earlier: "_Work") -> bool:
        if not (self.writes or earlier.writes) or (self.is_atomic and earlier.is_atomic):
            return False
        if self.task not in (OUTSIDE_BACKWARD, earlier.task):  # autograd makes those waits itself
            return False
        return bool((self._mask[: earlier.nbytes] & earlier._mask[: self.nbytes]).any())


def _join(clock: Clock, other: Clock) -> None:
    for stream, tick in other.items():
        clock[stream] = max(clock.get(stream, 0), tick)


class Timeline:
    def __init__(self, first: int, is_idle: bool) -> None:
        """Unless `is_idle`, the `first` stream may still be writing any memory with no history."""
        self._first = first
        self._clocks: defaultdict[int, Clock] = defaultdict(dict, {first: {first: 1}})
        self._host: Clock = {first: 1} if is_idle else {}
        self._history: WeakKeyDictionary[torch.UntypedStorage, dict[int, list[_Work]]]
        self._history = WeakKeyDictionary()

    def now(self, stream: int) -> Clock:
        _join(self._clocks[stream], self._host)
        return dict(self._clocks[stream])

    def wait(self, stream: int, until: Clock) -> None:
        _join(self._clocks[stream], until)

    def wait_on_host(self, until: Clock | None) -> None:
        """The host waits until that clock, or for all streams if it is None."""
        clocks = self._clocks.values() if until is None else [until]
        for clock in clocks:
            _join(self._host, clock)

    def allocated(self, storages: Iterable[torch.UntypedStorage]) -> None:
        self._history.update({storage: {} for storage in storages})

    def moved(self, old: torch.UntypedStorage, new: torch.UntypedStorage) -> None:
        if old in self._history:
            self._history[new] = self._history.pop(old)

    def add(self, stream: int, name: str, uses: list[MemoryUse]) -> KernelFault | None:
        clock, fault = self._clocks[stream], None
        _join(clock, self._host)
        clock[stream] = tick = clock.get(stream, 0) + 1
        task = torch._C._current_graph_task_id()
        for use in uses:
            nbytes, history = use.storage.nbytes(), self._history_of(use.storage)
            work = _Work(name, use.source, tick, task, use.mark, nbytes, use.writes, use.is_atomic)
            for other, done in history.items():
                for earlier in reversed(done):
                    if fault or earlier.tick <= clock.get(other, 0):
                        break
                    fault = _race(work, earlier) if work.conflicts_with(earlier) else None
            history.setdefault(stream, []).append(work)
        return fault

    def _history_of(self, storage: torch.UntypedStorage) -> dict[int, list[_Work]]:
        if storage not in self._history:
            whole = (lambda mask: mask.fill(True)), storage.nbytes()
            unseen = _Work("earlier work", None, 1, OUTSIDE_BACKWARD, *whole, writes=True)
            self._history[storage] = {self._first: [unseen]}
        return self._history[storage]


def _race(work: _Work, earlier: _Work) -> KernelFault:
    source = work.source or earlier.source
    place = f" at {earlier.source}" if earlier.source not in (None, source) else ""
    message = (
        f"{work.name} {'writes' if work.writes else 'reads'} memory that {earlier.name}{place} may "
        f"still be {'writing' if earlier.writes else 'reading'} on another stream. Call "
        "wait_stream or wait_event on the later one's stream first"
    )
    return KernelFault(Kind.RACE, message, source)
