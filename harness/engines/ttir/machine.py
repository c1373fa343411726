"""The state of a running launch, and the loop that takes a batch of programs through a block."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Protocol

import numpy as np

from kernelgauge.engines.core.memory import Memory
from kernelgauge.engines.core.records import Grid, LaunchOptions
from kernelgauge.engines.core.state import LaunchState
from kernelgauge.engines.ttir.compiler import Compiler
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.marks import apply_marked
from kernelgauge.engines.ttir.steps import Step
from kernelgauge.engines.ttir.values import Marked, take
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind, SourceLine

# A mark's low bits hold an offset in bytes. The bits from here up hold the number of its origin in
# `Machine.mark_origins`.
MARK_SHIFT: Final = 44
# These stand in place of a region, where the mark is a reduction's or a division's, and no load's.
ORDER_MARK: Final = -1
DIVISION_MARK: Final = -2
_NO_MEMORY: Final = Memory(None)
_USUAL_OPTIONS: Final = LaunchOptions()

Waiting = Generator[bool, None, Any]
"""Work that can be suspended. It yields when it waits: True if nothing changed since last time."""

Effect = Callable[["Frame"], Waiting | None]
"""An operation that needs more than its operands: memory, the programs' ids, or a region."""

# One numpy call costs about as much as going over this many elements.
_ELEMENTS_PER_STEP: Final = 2000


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


class ThreadObserver(Protocol):
    """Follows one batch, to find races between the threads of each of its programs."""

    trail: list[tuple[Routine, np.ndarray]]  # the blocks entered, and by which programs

    def barrier(self, ids: np.ndarray) -> None: ...

    def note(self, use: Any, access: Any, runs: Any, values: np.ndarray | None) -> None: ...


@dataclass(slots=True, eq=False)
class Frame:
    """A batch of programs that are all at the same place in the kernel."""

    machine: Machine
    slots: list[Any]
    ids: np.ndarray  # the programs' places in the grid, with x running fastest
    threads: ThreadObserver | None = None

    def subset(self, rows: np.ndarray, live: Iterable[int]) -> Frame:
        """Some of the programs. Only the `live` slots may be read before they are written."""
        slots, size = self.slots.copy(), len(self.ids)
        for at in live:
            slots[at] = take(slots[at], rows, size)
        return Frame(self.machine, slots, self.ids[rows], self.threads)

    def assign(self, targets: Iterable[int], values: Iterable[Any]) -> None:
        slots = self.slots
        for at, value in zip(targets, values, strict=True):
            slots[at] = value


class Machine(LaunchState):
    """What all the batches of one launch share."""

    def __init__(
        self,
        name: str = "",
        grid: Grid = (1, 1, 1),
        memory: Memory | None = None,
        options: LaunchOptions = _USUAL_OPTIONS,
        compiler: Compiler | None = None,
    ) -> None:
        super().__init__(name, grid, memory or _NO_MEMORY, options)
        self.compiler = compiler
        self.reached: set[Routine] = set()
        self.work = 0  # steps so far
        self.version = 0  # goes up whenever memory may have changed
        self.marking = False  # whether any value of the running batch may be marked
        self.mark_origins: dict[tuple[Operation, int], int] = {}  # (op, region) -> code
        self.printed = 0  # lines
        self.waiting_at: Operation  # where a program last gave way to the others
        self.waiting_work = 0  # steps spent waiting since a wait last ended

    def enter(self, routine: Routine, frame: Frame) -> None:
        self.reached.add(routine)
        self.work += routine.cost(len(frame.ids))
        if frame.threads is not None:
            frame.threads.trail.append((routine, frame.ids))

    def apply(self, step: Step, slots: list[Any]) -> None:
        apply_marked(step, slots)

    def mark_code(self, op: Operation, region: int) -> int:
        """The mark for values from `op` that cannot be trusted."""
        self.marking = True
        return self.mark_origins.setdefault((op, region), len(self.mark_origins) + 1) << MARK_SHIFT

    def trusted(
        self, value: Any, frame: Frame, op: Operation, use: str, mask: np.ndarray | None = None
    ) -> Any:
        """The value without its marks. Faults if an element that `mask` keeps is marked."""
        if type(value) is not Marked:
            return value
        mark = value.mark if mask is None else value.mark * mask
        if mark.any():
            self.distrust(mark, frame, op, use)
        return value.value

    def distrust(self, mark: np.ndarray, frame: Frame, op: Operation, use: str) -> None:
        place, code = first_marked(mark, frame)
        origin, index = list(self.mark_origins)[(code >> MARK_SHIFT) - 1]
        where = place_of_use(op, origin)
        if index == ORDER_MARK:
            what = (
                f"reduces with a function whose result depends on the order of its operands, and "
                f"that reaches {use}{where}. A GPU combines them in another order in each thread"
            )
            return self.report(self.fault(Kind.REDUCE_ORDER, origin, place, what))
        if index == DIVISION_MARK:
            return self.report(self.division_fault(origin, place, f"{use}{where}"))
        region = self.memory.regions[index]
        offset = region.element(code & (1 << MARK_SHIFT) - 1)
        what = f"reads {region.name}[{offset}], which nobody wrote, and it reaches {use}{where}"
        self.report(self.fault(Kind.UNINITIALIZED, origin, place, what, region.name, offset))

    def division_fault(self, division: Operation, place: int, use: str) -> KernelFault:
        what = (
            f"divides an integer by zero, and the result, which is unspecified on a GPU, reaches "
            f"{use}. Give those lanes another divisor, or discard them with a mask or tl.where"
        )
        return self.fault(Kind.UNINITIALIZED, division, place, what)

    def partition(self, condition: Any, frame: Frame, op: Operation) -> bool | Sequence[np.ndarray]:
        """The condition if all programs agree; else the rows where it holds, and the others."""
        condition = self.trusted(condition, frame, op, "a branch")
        holding = np.count_nonzero(condition)
        if holding in (0, len(condition)):
            return bool(holding)
        return condition.nonzero()[0], (~condition).nonzero()[0]


def place_of_use(op: Operation, origin: Operation) -> str:
    """The words that say where a marked value is used, if that is not the line that made it."""
    return f" at {op.source}" if op.source and op.source != origin.source else ""


def first_marked(mark: np.ndarray, frame: Frame) -> tuple[int, int]:
    """The first program with a marked element, and that element's code."""
    at = int((mark != 0).argmax())
    return frame.ids[at // (mark.size // len(mark))], mark.item(at)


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
    """Run `work` to its end without yielding to other programs, and return its result."""
    try:
        while True:
            next(work)
    except StopIteration as stop:
        return stop.value
