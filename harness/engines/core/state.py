"""What the checks of bounds and races need to know of a running launch."""

from typing import Any, Protocol

import numpy as np

from kernelgauge.engines.core.memory import Memory, Storage
from kernelgauge.engines.core.ordering import Ordering
from kernelgauge.engines.core.records import Grid, LaunchOptions
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind, SourceLine


class Instruction(Protocol):
    """One operation of a kernel's code."""

    @property
    def source(self) -> SourceLine | None: ...


class LaunchState:
    """What all the programs of one launch share.

    A program's `place` is its index in the grid, with x running fastest.
    """

    def __init__(self, name: str, grid: Grid, memory: Memory, options: LaunchOptions) -> None:
        self.name = name
        self.grid = grid
        self.memory = memory
        self.options = options
        self.waived: dict[tuple[Kind, SourceLine | None], KernelFault] = {}
        self.ordering: Ordering | None = None  # set if programs take turns, one at a time
        self.trackers: dict[Storage, Any] = {}  # used only by the race check

    def program(self, place: int) -> tuple[int, int, int]:
        width, height, _ = self.grid
        return int(place) % width, int(place) // width % height, int(place) // (width * height)

    def fault(
        self,
        kind: Kind,
        op: Instruction,
        place: int,
        what: str,
        argument: str = "",
        offset: int | None = None,
    ) -> KernelFault:
        """Build a fault whose message is "program (x, y, z) of <kernel>", followed by `what`."""
        program = self.program(place)
        message = f"program {program} of {self.name} {what}"
        return KernelFault(kind, message, op.source, program, argument, offset)

    def report(self, fault: KernelFault) -> None:
        """Raise a fault that the launch could survive, or record it if its kind is waived."""
        if fault.kind not in self.options.waived:
            raise fault
        self.waived.setdefault((fault.kind, fault.source), fault)


class Batch(Protocol):
    """Programs that run the same instruction together."""

    @property
    def machine(self) -> LaunchState: ...

    @property
    def ids(self) -> np.ndarray:
        """The programs' places."""
