"""What a check found. Plain records: they travel from workers, and need no torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any, Final

from kernelgauge.check.branches import ConstexprBranch, outermost, without_code
from kernelgauge.check.summaries import (
    CaseSummary,
    CodeCoverage,
    ConfigCoverage,
    LimitSummary,
    OpenObligations,
    ReplaySummary,
    WorkloadSummary,
)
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


@dataclass(frozen=True)
class DtypeResult:
    """What one search found, or what a GPU's and the emulator's found together."""

    dtype: str
    gpu: str = ""  # This is set for the second and later of an op's `gpus`.

    # These decide the status.
    error: str | None = None
    failures: Sequence[Failure] = ()
    obligations: OpenObligations = field(default_factory=OpenObligations)
    known: Sequence[Failure] = ()

    warnings: Sequence[Failure] = ()
    notes: Sequence[str] = ()
    reproduced: frozenset[str] = frozenset()  # the reasons of the known faults that showed
    lost_process: bool = False  # It failed by a crash or a timeout.
    seconds: float = 0.0

    # These say what was covered.
    replay: ReplaySummary = field(default_factory=ReplaySummary)
    searched: CaseSummary = field(default_factory=CaseSummary)
    code: CodeCoverage = field(default_factory=CodeCoverage)
    configs: ConfigCoverage = field(default_factory=ConfigCoverage)
    guarantees: Mapping[str, bool] = field(default_factory=dict)  # whether each tested one held
    workloads: WorkloadSummary = field(default_factory=WorkloadSummary)
    limits: LimitSummary = field(default_factory=LimitSummary)

    @property
    def cases(self) -> int:
        return self.searched.count

    @property
    def mode(self) -> str:
        return self.searched.mode

    @property
    def margin(self) -> float:
        return self.searched.margin

    @property
    def unchecked(self) -> list[str]:
        """One sentence for each open obligation."""
        return list(self.obligations.sentences)

    @property
    def label(self) -> str:
        return f"{self.dtype} on {self.gpu}" if self.gpu else self.dtype

    @property
    def sharpness(self) -> float | None:
        """The sharpness of the output that was judged least sharply."""
        outputs = self.searched.outputs.values()
        return max((output.sharpness for output in outputs if output.sharpness), default=None)

    @property
    def status(self) -> Status:
        return Status.of(
            error=self.error, failed=self.failures, unchecked=self.unchecked, known=self.known
        )


def _distinct(groups: Iterable[Iterable[str]]) -> list[str]:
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
        return sum(part.searched.also_emulated for part in self.parts)

    @property
    def margin(self) -> float:
        return max((part.margin for part in self.parts), default=0.0)

    @property
    def mode(self) -> str:
        modes = {part.mode for part in self.parts}
        return next((mode for mode in ("hardware", "emulated") if mode in modes), "native")

    @property
    def cuda_archs(self) -> list[int]:
        return sorted({arch for part in self.parts for arch in part.searched.cuda_archs})

    @property
    def failures(self) -> list[Failure]:
        return [failure for part in self.parts for failure in part.failures]

    @property
    def known(self) -> list[Failure]:
        return [failure for part in self.parts for failure in part.known]

    @property
    def errors(self) -> list[str]:
        errors = [self.import_error, *(part.error for part in self.parts)]
        return _distinct([error] for error in errors if error)

    @property
    def unchecked(self) -> list[str]:
        return _distinct(part.unchecked for part in self.parts)

    @property
    def notes(self) -> list[str]:
        return _distinct(part.notes for part in self.parts)

    @property
    def warnings(self) -> list[Failure]:
        """The first warning of each kind and line. Those with different bundles all stay."""
        first: dict[object, Failure] = {}
        for warning in (warning for part in self.parts for warning in part.warnings):
            first.setdefault(
                (warning.finding.kind, warning.finding.source, warning.bundle), warning
            )
        return list(first.values())

    @property
    def workloads_judged(self) -> int:
        return sum(part.workloads.judged for part in self.parts)

    @property
    def workloads_sliced(self) -> list[SlicedWorkload]:
        return [workload for part in self.parts for workload in part.workloads.sliced]

    @property
    def workloads_not_judged(self) -> list[tuple[str, str]]:
        left = (workload for part in self.parts for workload in part.workloads.not_judged)
        return list(dict.fromkeys(left))

    @property
    def limits(self) -> list[SizeLimit]:
        return [limit for part in self.parts for limit in part.limits.found]

    @property
    def guarantees(self) -> dict[str, bool]:
        """Whether each held wherever it was tried, declared or not."""
        tried = [part.guarantees for part in self.parts]
        return {name: all(held.get(name, True) for held in tried) for name in _distinct(tried)}

    @property
    def _without_code(self) -> set[ConstexprBranch]:
        compiled = {
            line for part in self.parts for line in (*part.code.lines, *part.code.call_lines)
        }
        return without_code(compiled)

    @property
    def branches_never_compiled(self) -> list[ConstexprBranch]:
        decided = {branch for part in self.parts for branch in part.code.branches}
        selected = {each for part in self.parts for each, was in part.code.branches.items() if was}
        return outermost((decided | self._without_code) - selected)

    @property
    def lines_never_reached(self) -> list[SourceLine]:
        lines = {line for part in self.parts for line in part.code.lines}
        lines |= {SourceLine(each.file, line) for each in self._without_code for line in each.lines}
        lines -= {line for part in self.parts for line in part.code.lines_reached}
        return sorted(lines, key=lambda line: (line.file, line.line))

    @property
    def configs_never_reached(self) -> list[str]:
        configs = {config for part in self.parts for config in part.configs.declared}
        return sorted(configs - {config for part in self.parts for config in part.configs.reached})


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
            "known": [_failure_json(known) | {"reason": known.known} for known in result.known],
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
            "cuda_archs": result.cuda_archs,
            "cases": result.cases,
            "emulated_cases": result.emulated_cases,
            "replayed": sum(part.replay.count for part in result.parts),
            "workloads_judged": result.workloads_judged,
            "workloads_in_slices": [asdict(workload) for workload in result.workloads_sliced],
            "workloads_not_judged": [
                {"case": case, "reason": reason} for case, reason in result.workloads_not_judged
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
                    "outputs": {
                        name: asdict(output) for name, output in part.searched.outputs.items()
                    },
                }
                for part in result.parts
            },
            "seconds": round(sum(part.seconds for part in result.parts), 3),
        }
        for result in results
    ]
    return {"format": "kernelgauge-check", "version": JSON_VERSION, "ops": ops}
