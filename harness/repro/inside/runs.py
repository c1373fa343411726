"""Run a sample in the emulator while its launches are inspected."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Final

import numpy as np

from kernelgauge import bridge
from kernelgauge.bridge import launch_mode
from kernelgauge.engines.core.engine import Code, Engine
from kernelgauge.engines.core.observer import Computed, ProgramObserver
from kernelgauge.engines.core.records import LaunchOptions, Touched
from kernelgauge.judge.exact_runs import ExactRuns
from kernelgauge.judge.outputs import Outputs
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.op import Op
from kernelgauge.trial.calls.for_the_judge import runs_for
from kernelgauge.trial.calls.kernel_run import KernelRun
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.triage import past_known_faults

_MOST_VALUES: Final = 200_000  # that are kept of one program
_MOST_BYTES: Final = 1 << 29


@dataclass(frozen=True)
class ProgramAt:
    launch: int  # its index among the launches of the run
    place: int  # in the grid, with x running fastest


@dataclass(frozen=True)
class InspectedLaunch:
    launch: bridge.Launch
    lines: frozenset[SourceLine]
    can_be_observed: bool
    stores: list[Touched]

    def program(self, place: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(place, self.launch.grid, order="F")))

    def place(self, program: tuple[int, ...]) -> int | None:
        """None if the grid has no such program."""
        grid = self.launch.grid
        if not all(index < size for index, size in zip(program, grid, strict=True)):
            return None
        return sum(index * math.prod(grid[:axis]) for axis, index in enumerate(program))


@dataclass
class InspectedRun:
    """It is the inspector of a launch mode while it runs."""

    observed: ProgramAt | None
    launches: list[InspectedLaunch] = field(default_factory=list)
    values: list[Computed] = field(default_factory=list)  # of the observed program
    is_cut_short: bool = False  # That program computed more values than can be kept.
    steps: dict[int, Outputs] = field(default_factory=dict)
    fault: KernelFault | None = None
    _bytes: int = 0

    def __call__(
        self, launch: bridge.Launch, engine: Engine[Any], code: Code, options: LaunchOptions
    ) -> LaunchOptions:
        stores = [] if options.writes is None else options.writes
        if self.observed and self.observed.launch == len(self.launches):
            options = replace(options, observer=ProgramObserver(self.observed.place, self._keep))
        lines = code.lines | getattr(code, "call_lines", frozenset())
        self.launches.append(InspectedLaunch(launch, lines, engine.offers_observer, stores))
        return replace(options, writes=stores)

    def _keep(self, value: Computed) -> None:
        self._bytes += value.values.nbytes
        if len(self.values) == _MOST_VALUES or self._bytes > _MOST_BYTES:
            self.is_cut_short = True
        else:
            self.values.append(value)

    def writer_of(self, address: int) -> ProgramAt | None:
        """The program that was the last to store to that byte."""
        for index, launch in reversed(list(enumerate(self.launches))):
            for store in reversed(launch.stores):
                element = (address - store.address) // store.itemsize
                hits = (store.starts <= element) & (element < store.starts + store.length)
                if hits.any():
                    return ProgramAt(index, int(store.programs[hits.argmax()]))
        return None


@dataclass(frozen=True)
class Inspection:
    """Call its methods inside `platform.host(op)`."""

    op: Op
    sample: Sample
    platform: Platform

    @property
    def _key(self) -> str:
        return f"the inside of {self.op.name}"

    def run(self, observed: ProgramAt | None, *, finds_non_finite: bool = False) -> InspectedRun:
        platform = past_known_faults(self.op, self.sample.case.params, self.platform)
        platform = platform.emulating(finds_non_finite=finds_non_finite)
        run, kernel = InspectedRun(observed), KernelRun(self.op, self.sample, platform, self._key)
        with kernel.recording():
            launch_mode.current().inspector = run
            run.steps = dict(kernel.calls())
        if isinstance(kernel.error, KernelFault):
            run.fault = kernel.error
        return run

    def run_in_float64(self, observed: ProgramAt) -> Iterator[Computed]:
        """The program's values in the exact run, as far as the kernel has one."""
        run = InspectedRun(observed)

        def attach(*_: Any) -> None:
            launch_mode.current().inspector = run

        with contextlib.suppress(Exception):  # What it computed before it stopped still counts.
            runs = ExactRuns(runs_for(self.op, self.platform, self._key), self.sample)
            runs.run(None, prepare=attach)
        return iter(run.values)
