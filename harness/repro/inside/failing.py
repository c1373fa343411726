"""Find the program that fails, and record it on its way through a line."""

from dataclasses import dataclass
from pathlib import Path
from typing import Final

import numpy as np
import torch

from kernelgauge.engines.core.observer import Computed
from kernelgauge.judge.comparison import Comparison
from kernelgauge.model.findings import Finding, Kind, SourceLine
from kernelgauge.repro.inside.request import Look
from kernelgauge.repro.inside.runs import InspectedLaunch, InspectedRun, Inspection, ProgramAt
from kernelgauge.repro.inside.visits import (
    KernelVariable,
    SourceIndex,
    SourceStatement,
    Visit,
    visits_of,
)

_NO_OBSERVER: Final = "the engine that runs {} does not show a kernel's variables; Triton's does"


class NothingToShow(Exception):
    """Its message says why."""


@dataclass(frozen=True)
class FailingProgram:
    heading: str  # which program this is, and why it was picked
    statement: SourceStatement
    visits: list[Visit]  # of all statements
    shown: int  # the index among those of the visit to show
    remark: str  # which of the statement's visits that is
    in_float64: Visit | None  # the same visit in the exact run


@dataclass(frozen=True)
class _WorstElement:
    name: str
    step: int
    index: tuple[int, ...]
    is_finite: bool

    @classmethod
    def of(cls, seen: Comparison, step: int) -> "_WorstElement":
        flat = int(seen.ratio.argmax())
        index = tuple(map(int, np.unravel_index(flat, seen.ratio.shape)))
        return cls(seen.name, step, index, bool(seen.actual.flatten()[flat].isfinite()))

    def __str__(self) -> str:
        return f"{self.name}{list(self.index)}"

    def address_in(self, run: InspectedRun) -> int | None:
        live = run.steps[self.step].live.get(self.name) if self.step in run.steps else None
        if not isinstance(live, torch.Tensor) or live.layout != torch.strided:
            return None
        if len(self.index) < live.dim() or not all(map(int.__lt__, self.index, live.shape)):
            return None
        offset = sum(at * stride for at, stride in zip(self.index, live.stride(), strict=False))
        return live.data_ptr() + offset * live.element_size()


def is_finite(value: Computed) -> bool:
    defined = value.values if value.undefined is None else value.values[~value.undefined]
    return bool(np.isfinite(defined).all())


def _located(line: SourceLine, run: InspectedRun, index: SourceIndex) -> SourceStatement:
    """The statement of a launched kernel that the user's FILE:LINE means."""
    lines = {each for launch in run.launches for each in launch.lines}
    tail, resolved = Path(line.file).parts, Path(line.file).resolve()
    files = {
        each.file
        for each in lines
        if Path(each.file).parts[-len(tail) :] == tail or Path(each.file).resolve() == resolved
    }
    for file in sorted(files):
        statement = index.statement_at(SourceLine(file, line.line))
        if any(map(statement.holds, lines)):
            return statement
    near = sorted(lines, key=lambda each: (each.file not in files, abs(each.line - line.line)))
    hint = f" The nearest line that does is {near[0]}." if near else ""
    raise NothingToShow(f"{line} computes nothing in the kernels that the call launches.{hint}")


def _culprit(run: InspectedRun, worst: _WorstElement | None) -> tuple[ProgramAt, str] | None:
    if run.fault and run.fault.program and run.launches:
        place = run.launches[-1].place(run.fault.program)
        if place is not None:
            return ProgramAt(len(run.launches) - 1, place), f"has the fault ({run.fault.kind})"
    address = worst.address_in(run) if worst else None
    writer = None if address is None else run.writer_of(address)
    return (writer, f"stored the worst element, {worst}") if writer else None


def _line_of(
    finding: Finding | None, run: InspectedRun, culprit: tuple[ProgramAt, str] | None
) -> SourceLine:
    """The finding's line if it is a kernel's, and else the last store of the suspect launch."""
    source = finding and finding.source
    if source and any(source in launch.lines for launch in run.launches):
        return source
    launch = run.launches[culprit[0].launch if culprit else -1]
    if stores := [store.source for store in launch.stores if store.source]:
        return stores[-1]
    raise NothingToShow("no line of a kernel is suspect, so name one as FILE:LINE")


def _holding(statement: SourceStatement, run: InspectedRun) -> list[int]:
    """The launches that have the statement, without an autotuner's trials if there are others."""
    found = [at for at, seen in enumerate(run.launches) if any(map(statement.holds, seen.lines))]
    return [at for at in found if not run.launches[at].launch.trial] or found


def _picked(
    look: Look, statement: SourceStatement, run: InspectedRun, culprit: tuple[ProgramAt, str] | None
) -> tuple[ProgramAt, str]:
    launches = _holding(statement, run)
    if culprit and any(map(statement.holds, run.launches[culprit[0].launch].lines)):
        program, reason = culprit[0], f"It {culprit[1]}."
    else:
        program = ProgramAt(launches[0], 0)
        reason = "No program of this launch is known to be at fault: --program picks another."
    if look.program is None:
        return program, reason
    seen = run.launches[program.launch]
    if (place := seen.place(look.program)) is None:
        grid = seen.launch.grid
        raise NothingToShow(f"the grid of {seen.launch.kernel} is {grid}: it has no {look.program}")
    return ProgramAt(program.launch, place), reason if place == program.place else ""


def _constants_of(seen: InspectedLaunch) -> dict[str, KernelVariable]:
    return {
        name: KernelVariable(Computed((), "", np.array(value), name), 0)
        for name, value in seen.launch.constants.items()
        if isinstance(value, int | float) and abs(value) < 1 << 63
    }


def _visit_to_show(visits: list[Visit], own: list[int], address: int | None) -> tuple[int, str]:
    """One of `own`, which are the indices of the statement's visits, and why."""
    for at, visit in enumerate(visits):
        stores = [each.stored_at for each in visit.results if each.stored_at is not None]
        if any(address in addresses for addresses in stores) and at >= own[0]:
            if at < own[-1]:
                return max(
                    each for each in own if each <= at
                ), "the last up to the store of that element"
            break
    for at in own:
        results = [each.values for each in visits[at].results if not is_finite(each)]
        if any((np.isnan(values) | (values > 0) & np.isinf(values)).any() for values in results):
            return at, "the first with a NaN or an inf"
    return own[-1], "the last"


def failing_program(
    inspection: Inspection, look: Look, finding: Finding | None, seen: Comparison | None
) -> FailingProgram:
    """Raises NothingToShow. `seen` is the output that the finding is about."""
    if inspection.platform.is_hardware or not inspection.sample.steps:
        raise NothingToShow("it takes the emulator, and a bundle that has tensors")
    worst = _WorstElement.of(seen, (finding and finding.step) or 1) if seen else None
    run, index = inspection.run(None), SourceIndex()
    if not run.launches:
        raise NothingToShow("the call launches no kernel that the emulator runs")
    if not any(launch.can_be_observed for launch in run.launches):
        raise NothingToShow(_NO_OBSERVER.format(run.launches[0].launch.kernel))
    culprit = _culprit(run, worst)
    statement = _located(look.line or _line_of(finding, run, culprit), run, index)
    launches = _holding(statement, run)
    is_lost = (worst and not worst.is_finite) or (finding and finding.kind is Kind.NON_FINITE)
    if is_lost and not (culprit and culprit[0].launch in launches):
        culprit = _culprit(inspection.run(None, finds_non_finite=True), None) or culprit
    program, reason = _picked(look, statement, run, culprit)
    launch = run.launches[program.launch]
    name = f"Program {launch.program(program.place)} of {launch.launch.kernel}"
    if not launch.can_be_observed:
        raise NothingToShow(_NO_OBSERVER.format(launch.launch.kernel))

    observed, constants = inspection.run(program), _constants_of(launch)
    visits = visits_of(observed.values, index, constants)
    is_stopped = observed.fault and len(observed.launches) == program.launch + 1
    if is_stopped and observed.fault and observed.fault.source:
        at_fault = index.statement_at(observed.fault.source)
        if not visits or visits[-1].statement != at_fault:
            visits.append(Visit(at_fault, (), visits[-1].variables if visits else constants))
    own = [at for at, visit in enumerate(visits) if visit.statement == statement]
    cut = " in the part of its run that could be kept" if observed.is_cut_short else ""
    if not own:
        raise NothingToShow(f"{name} never runs {statement.start}{cut}")
    shown, why = _visit_to_show(visits, own, worst.address_in(observed) if worst else None)
    if is_stopped:
        shown, why = own[-1], "the last before the fault"
    if look.visit is not None:
        if not 1 <= look.visit <= len(own):
            raise NothingToShow(f"--visit must be from 1 to {len(own)} for this line")
        shown, why = own[look.visit - 1], "as you asked"
    number = own.index(shown)
    exact = visits_of(inspection.run_in_float64(program), index, constants)
    exact = [visit for visit in exact if visit.statement == statement]
    place = f"launch {program.launch + 1} of {len(run.launches)}, grid {launch.launch.grid}"
    times = f"It runs the line {len(own):,} times{cut}. This is visit {number + 1:,}, {why}."
    return FailingProgram(
        f"{name} ({place}). {reason}".strip(),
        statement,
        visits,
        shown,
        times if len(own) > 1 or cut else "",
        exact[number] if len(exact) == len(own) else None,
    )
