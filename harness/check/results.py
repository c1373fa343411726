"""What a check found. Plain records: they travel from workers, and need no torch."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any, Final

from kernelgauge.check.branches import ConstexprBranch, outermost, without_code
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.limits import SizeLimit
from kernelgauge.model.status import Failure, SlicedWorkload, Status

JSON_VERSION: Final = 1


class Review(Enum):
    """What a GPU says of a case that the emulator has failed."""

    FAILS = "it fails the case too"
    PASSES = "it passes, though the emulator's values were plainly wrong"
    OVERRULES = "it does not show the fault, and could not have hidden one of that kind"
    CANNOT_SHOW = "the fault is of a kind that it may hide"
    CANNOT_TELL = "it could not run the case"
    RUNS_NATIVE_CODE = "the case runs code that the emulator left out"


@dataclass
class OutputCoverage:
    """How sharply one result, mutated input or gradient was judged."""

    cases: int = 0  # in which it had elements
    judged: int = 0  # those in which it was not wholly set aside
    exact: int = 0  # those in which an exact run judged it
    sharpness: float | None = None  # the least relative error that would have failed


@dataclass
class DtypeResult:
    dtype: str
    mode: str = "native"  # "emulated" once a launch was, or "hardware"
    cases: int = 0
    emulated_cases: int = 0  # beside those, if they ran on a GPU
    margin: float = 0.0  # the largest error / allowance among the results that passed
    failures: list[Failure] = field(default_factory=list)
    known: list[Failure] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # one sentence for each open obligation
    # These three tell how the open obligations merge with those of the other engine's search.
    for_either_engine: dict[str, list[str]] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)  # what this engine cannot run
    is_unfinished: bool = False  # time, memory or the user ended it
    reproduced: set[str] = field(default_factory=set)  # the reasons of known faults that showed
    notes: list[str] = field(default_factory=list)
    warnings: list[Failure] = field(default_factory=list)  # they change no status
    error: str | None = None
    outputs: dict[str, OutputCoverage] = field(default_factory=dict)
    lines: set[SourceLine] = field(default_factory=set)
    call_lines: set[SourceLine] = field(default_factory=set)  # compiled too, and inlined away
    lines_reached: set[SourceLine] = field(default_factory=set)
    # A branch has True if some launch selected it.
    branches: dict[ConstexprBranch, bool] = field(default_factory=dict)
    configs: set[str] = field(default_factory=set)
    configs_reached: set[str] = field(default_factory=set)
    guarantees: dict[str, bool] = field(default_factory=dict)  # whether each that was tried held
    gpu: str = ""  # set for an op's further `gpus`
    workloads: int = 0  # those that the dry run covered
    workloads_judged: int = 0  # those whose values were
    workloads_sliced: list[SlicedWorkload] = field(default_factory=list)  # among those
    workloads_left: list[tuple[str, str]] = field(default_factory=list)  # the others, and why
    limits: list[SizeLimit] = field(default_factory=list)
    unchecked_limits: list[str] = field(default_factory=list)  # among `unchecked`
    replayed: int = 0  # earlier failures, which ran before the search
    cleared: list[str] = field(default_factory=list)  # the recipes of open findings that now pass
    fails_again: bool = False  # in one of those
    lost_process: bool = False  # it failed by a crash or a timeout
    seconds: float = 0.0

    @property
    def label(self) -> str:
        return f"{self.dtype} on {self.gpu}" if self.gpu else self.dtype

    @property
    def sharpness(self) -> float | None:
        """That of the output which was judged least sharply."""
        return max(filter(None, (one.sharpness for one in self.outputs.values())), default=None)

    @property
    def status(self) -> Status:
        return Status.of(
            error=self.error, failed=self.failures, unchecked=self.unchecked, known=self.known
        )


def _once(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(item for group in groups for item in group))


@dataclass
class OpResult:
    name: str
    label: str  # see `OpRef.label`
    file: str
    parts: list[DtypeResult] = field(default_factory=list)
    tolerances: tuple[str, ...] = ()  # those that the declaration loosened
    promised: tuple[str, ...] = ()  # the guarantees that it declares
    skipped: str = ""  # why, if it was
    import_error: str = ""  # set if this stands for a module, which could not be imported

    @property
    def status(self) -> Status:
        found = {Status.ERROR} if self.import_error else {part.status for part in self.parts}
        return next((status for status in Status if status in found), Status.SKIPPED)

    @property
    def cases(self) -> int:
        return sum(part.cases for part in self.parts)

    @property
    def emulated_cases(self) -> int:
        return sum(part.emulated_cases for part in self.parts)

    @property
    def margin(self) -> float:
        return max((part.margin for part in self.parts), default=0.0)

    @property
    def mode(self) -> str:
        modes = {part.mode for part in self.parts}
        return next((mode for mode in ("hardware", "emulated") if mode in modes), "native")

    @property
    def failures(self) -> list[Failure]:
        return [failure for part in self.parts for failure in part.failures]

    @property
    def known(self) -> list[Failure]:
        return [failure for part in self.parts for failure in part.known]

    @property
    def errors(self) -> list[str]:
        errors = [self.import_error, *(part.error for part in self.parts)]
        return _once([error] for error in errors if error)

    @property
    def unchecked(self) -> list[str]:
        return _once(part.unchecked for part in self.parts)

    @property
    def notes(self) -> list[str]:
        return _once(part.notes for part in self.parts)

    @property
    def warnings(self) -> list[Failure]:
        """The first for each kind and line. Those that have a bundle are one to a question."""
        first: dict[object, Failure] = {}
        for warning in (warning for part in self.parts for warning in part.warnings):
            first.setdefault(
                (warning.finding.kind, warning.finding.source, warning.bundle), warning
            )
        return list(first.values())

    @property
    def workloads_judged(self) -> int:
        return sum(part.workloads_judged for part in self.parts)

    @property
    def workloads_sliced(self) -> list[SlicedWorkload]:
        return [workload for part in self.parts for workload in part.workloads_sliced]

    @property
    def workloads_left(self) -> list[tuple[str, str]]:
        return list(dict.fromkeys(one for part in self.parts for one in part.workloads_left))

    @property
    def limits(self) -> list[SizeLimit]:
        return [limit for part in self.parts for limit in part.limits]

    @property
    def guarantees(self) -> dict[str, bool]:
        """Whether each held wherever it was tried, declared or not."""
        tried = [part.guarantees for part in self.parts]
        return {name: all(one.get(name, True) for one in tried) for name in _once(tried)}

    @property
    def _without_code(self) -> set[ConstexprBranch]:
        compiled = {line for part in self.parts for line in (*part.lines, *part.call_lines)}
        return without_code(compiled)

    @property
    def branches_never_compiled(self) -> list[ConstexprBranch]:
        decided = {branch for part in self.parts for branch in part.branches}
        selected = {each for part in self.parts for each, was in part.branches.items() if was}
        return outermost((decided | self._without_code) - selected)

    @property
    def lines_never_reached(self) -> list[SourceLine]:
        lines = {line for part in self.parts for line in part.lines}
        lines |= {SourceLine(each.file, line) for each in self._without_code for line in each.lines}
        lines -= {line for part in self.parts for line in part.lines_reached}
        return sorted(lines, key=lambda line: (line.file, line.line))

    @property
    def configs_never_reached(self) -> list[str]:
        configs = {config for part in self.parts for config in part.configs}
        return sorted(configs - {config for part in self.parts for config in part.configs_reached})


def exit_code(results: Sequence[OpResult], *, allow_unchecked: bool = False) -> ExitCode:
    codes = (result.status.exit_code for result in results)
    return ExitCode.worst(codes, allow_unchecked=allow_unchecked)


def _failure_json(failure: Failure) -> dict[str, Any]:
    finding = failure.finding
    return {
        "kind": str(finding.kind),
        "message": finding.message,
        "bundle": failure.bundle,
        "dtype": failure.dtype,
        "case": failure.case,
        "circumstances": list(failure.circumstances),
        "subject": finding.subject,
        "source": str(finding.source) if finding.source else None,
        "step": finding.step,
        "cause": finding.cause,
        "engine": failure.engine,
        "disagreement": failure.disagreement,
    }


def to_json(results: Sequence[OpResult]) -> dict[str, Any]:
    ops = [
        {
            "name": result.name,
            "label": result.label,
            "file": result.file,
            "status": str(result.status),
            "findings": [_failure_json(failure) for failure in result.failures],
            "known": [_failure_json(one) | {"reason": one.known} for one in result.known],
            "warnings": [_failure_json(warning) for warning in result.warnings],
            "errors": result.errors,
            "unchecked": result.unchecked,
            "skipped": result.skipped or None,
            "notes": result.notes,
            "tolerances": list(result.tolerances),
            "guarantees": {
                str(name): {"declared": name in result.promised, "holds": holds}
                for name, holds in result.guarantees.items()
            },
            "mode": result.mode,
            "cases": result.cases,
            "emulated_cases": result.emulated_cases,
            "replayed": sum(part.replayed for part in result.parts),
            "workloads_judged": result.workloads_judged,
            "workloads_in_slices": [asdict(workload) for workload in result.workloads_sliced],
            "workloads_not_judged": [
                {"case": case, "reason": reason} for case, reason in result.workloads_left
            ],
            "limits": [limit.as_json() for limit in result.limits],
            "margin": result.margin,
            "lines_never_reached": [str(line) for line in result.lines_never_reached],
            "branches_never_compiled": [
                {"source": f"{branch.file}:{branch}", "condition": branch.condition}
                for branch in result.branches_never_compiled
            ],
            "configs_never_reached": result.configs_never_reached,
            "dtypes": {
                part.label: {
                    "status": str(part.status),
                    "cases": part.cases,
                    "margin": part.margin,
                    "outputs": {name: asdict(one) for name, one in part.outputs.items()},
                }
                for part in result.parts
            },
            "seconds": round(sum(part.seconds for part in result.parts), 3),
        }
        for result in results
    ]
    return {"format": "kernelgauge-check", "version": JSON_VERSION, "ops": ops}
