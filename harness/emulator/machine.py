"""The state that all the batches of one launch share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Final

import numpy as np

from kernelgauge.emulator.frames import Frame, Routine, Step
from kernelgauge.emulator.marks import apply_marked
from kernelgauge.emulator.memory import Memory
from kernelgauge.emulator.records import Grid
from kernelgauge.emulator.values import Marked
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind
from kernelgauge.ttir import Operation

if TYPE_CHECKING:
    from kernelgauge.emulator.ordering import Ordering

# A mark's low bits hold an offset in bytes, and the rest counts the loads in `Machine.stale_loads`.
MARK_SHIFT: Final = 44


class Machine:
    def __init__(
        self, name: str = "", grid: Grid = (1, 1, 1), memory: Memory | None = None
    ) -> None:
        self.name = name
        self.grid = grid
        self.memory = memory or _NO_MEMORY
        self.reached: set[Routine] = set()
        self.work = 0  # steps so far
        self.version = 0  # goes up whenever memory may have changed
        self.marking = False  # whether any value of the running batch may be marked
        self.stale_loads: dict[tuple[Operation, int], int] = {}  # (load, region) -> code
        self.ordering: Ordering | None = None  # set if programs take turns, one at a time
        self.printed = 0  # lines
        self.waiting_at: Operation  # where a program last gave way to the others
        self.work_in_vain = 0  # steps spent waiting since a wait last ended

    def enter(self, routine: Routine, frame: Frame) -> None:
        self.reached.add(routine)
        self.work += routine.cost(len(frame.ids))

    def apply(self, step: Step, slots: list[Any]) -> None:
        apply_marked(step, slots)

    def program(self, place: int) -> tuple[int, int, int]:
        width, height, _ = self.grid
        return int(place) % width, int(place) // width % height, int(place) // (width * height)

    def fault(
        self,
        kind: Kind,
        op: Operation,
        place: int,
        what: str,
        argument: str = "",
        offset: int | None = None,
    ) -> KernelFault:
        """`what` goes on from "program (x, y, z) of the kernel"."""
        program = self.program(place)
        message = f"program {program} of {self.name} {what}"
        return KernelFault(kind, message, op.source, program, argument, offset)

    def trusted(
        self, value: Any, frame: Frame, op: Operation, use: str, mask: np.ndarray | None = None
    ) -> Any:
        """The bare value. It is a fault if an element that `mask` keeps is marked."""
        if type(value) is not Marked:
            return value
        mark = value.mark if mask is None else value.mark * mask
        if mark.any():
            self.distrust(mark, frame, op, use)
        return value.value

    def distrust(self, mark: np.ndarray, frame: Frame, op: Operation, use: str) -> None:
        place, code = first_marked(mark, frame)
        load, index = list(self.stale_loads)[(code >> MARK_SHIFT) - 1]
        region = self.memory.regions[index]
        offset = region.element(code & (1 << MARK_SHIFT) - 1)
        where = f" at {op.source}" if op.source and op.source != load.source else ""
        what = f"reads {region.name}[{offset}], which nobody wrote, and it reaches {use}{where}"
        raise self.fault(Kind.UNINITIALIZED, load, place, what, region.name, offset)

    def partition(self, condition: Any, frame: Frame, op: Operation) -> bool | Sequence[np.ndarray]:
        """The condition if all programs agree; else the rows where it holds, and the others."""
        condition = self.trusted(condition, frame, op, "a branch")
        holding = np.count_nonzero(condition)
        if holding in (0, len(condition)):
            return bool(holding)
        return condition.nonzero()[0], (~condition).nonzero()[0]


def first_marked(mark: np.ndarray, frame: Frame) -> tuple[int, int]:
    """The first program with a marked element, and that element's code."""
    at = int((mark != 0).argmax())
    return frame.ids[at // (mark.size // len(mark))], mark.item(at)


_NO_MEMORY: Final = Memory(None)
