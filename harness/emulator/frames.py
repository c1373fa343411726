"""The prepared form of a kernel, and the loop that runs a batch of programs through it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final

import numpy as np

from kernelgauge.emulator.values import take
from kernelgauge.model.findings import SourceLine
from kernelgauge.ttir import Operation

if TYPE_CHECKING:
    from kernelgauge.emulator.machine import Machine

Waiting = Generator[bool, None, Any]
"""Work that can be suspended. It yields when it waits: True if nothing changed since last time."""

Effect = Callable[["Frame"], Waiting | None]
"""An operation that needs more than its operands: memory, the programs' ids, or a region."""

# One numpy call costs about as much as going over this many elements.
_ELEMENTS_PER_STEP: Final = 2000


@dataclass(frozen=True, slots=True)
class Step:
    """An operation that only computes."""

    op: Operation
    function: Callable[..., Any]
    reads: tuple[int, ...]  # slots
    writes: tuple[int, ...]

    def bind(self) -> Callable[[list[Any]], None]:
        """The quickest way to run the step on a frame's slots."""
        function, reads, writes = self.function, self.reads, self.writes
        out, a, b = writes[0], reads[0], reads[-1]

        def unary(slots: list[Any]) -> None:
            slots[out] = function(slots[a])

        def binary(slots: list[Any]) -> None:
            slots[out] = function(slots[a], slots[b])

        def variadic(slots: list[Any]) -> None:
            slots[out] = function(*[slots[at] for at in reads])

        def several_results(slots: list[Any]) -> None:
            for at, value in zip(writes, function(*[slots[at] for at in reads]), strict=True):
                slots[at] = value

        if len(writes) > 1:
            return several_results
        return {1: unary, 2: binary}.get(len(reads), variadic)


@dataclass(frozen=True, slots=True)
class Segment:
    steps: tuple[Step, ...]
    bound: tuple[Callable[[list[Any]], None], ...]  # the same steps
    effect: Effect | None  # follows them


@dataclass(frozen=True, eq=False, slots=True)
class Routine:
    """One basic block."""

    arguments: tuple[int, ...]  # slots
    segments: tuple[Segment, ...]
    outputs: tuple[int, ...]  # the slots of the terminator's operands
    operations: tuple[Operation, ...]  # as in the IR, with the terminator last
    lines: frozenset[SourceLine]
    steps: int  # its fixed cost
    elements: int  # how many one program computes

    def cost(self, programs: int) -> int:
        """The work of one pass, in steps of about one numpy call."""
        return self.steps + self.elements * programs // _ELEMENTS_PER_STEP


@dataclass(slots=True, eq=False)
class Frame:
    """A batch of programs that are all at the same place in the kernel."""

    machine: Machine
    slots: list[Any]
    ids: np.ndarray  # the programs' places in the grid, with x running fastest

    def subset(self, rows: np.ndarray, live: Iterable[int]) -> Frame:
        """Some of the programs. Only the `live` slots may be read before they are written."""
        slots, size = self.slots.copy(), len(self.ids)
        for at in live:
            slots[at] = take(slots[at], rows, size)
        return Frame(self.machine, slots, self.ids[rows])

    def assign(self, targets: Iterable[int], values: Iterable[Any]) -> None:
        slots = self.slots
        for at, value in zip(targets, values, strict=True):
            slots[at] = value


def execute(routine: Routine, frame: Frame) -> Waiting:
    """Run one block, and return its terminator's operands."""
    machine, slots = frame.machine, frame.slots
    machine.enter(routine, frame)
    for segment in routine.segments:
        if machine.marking:
            for step in segment.steps:
                machine.apply(step, slots)
        else:
            for bound in segment.bound:
                bound(slots)
        if segment.effect is not None and (waiting := segment.effect(frame)) is not None:
            yield from waiting
    return [slots[at] for at in routine.outputs]


def finish(work: Waiting) -> Any:
    """Run to the end without giving way to anything."""
    try:
        while True:
            next(work)
    except StopIteration as stop:
        return stop.value
