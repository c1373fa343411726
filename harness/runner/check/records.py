"""Put the results of a check into a run file."""

from collections.abc import Sequence
from dataclasses import replace

from kernelgauge.model.status import Failure, Status
from kernelgauge.reports.store import schema
from kernelgauge.runner.check.results import OpResult
from kernelgauge.runner.check.wording import shorten


def _finding(failure: Failure) -> schema.FindingRecord:
    return schema.FindingRecord(
        kind=str(failure.finding.kind),
        message=shorten(failure.finding.message),
        subject=failure.finding.subject,
        dtype=failure.dtype,
        case="; ".join(filter(None, [failure.case, *failure.circumstances])),
        known=failure.known,
        bundle=failure.bundle and shorten(failure.bundle),
        repro=failure.repro,
        cause=failure.finding.cause or "",
        error_map=failure.error_map,
    )


def _checks(result: OpResult) -> list[schema.CheckRecord]:
    whole = schema.CheckRecord(
        op=result.label,
        file=shorten(result.file),
        status=str(result.status),
        tolerances=result.tolerances,
    )
    return [
        replace(
            whole,
            dtype=part.label,
            guarantees=tuple(name for name in result.promised if part.guarantees.get(name)),
            lacks=tuple(str(name) for name, holds in part.guarantees.items() if not holds),
            status=str(part.status),
            mode=part.mode,
            cases=part.cases,
            sharpness=None if part.failures else part.sharpness,
            margin=part.margin if part.cases and not part.failures else None,
            unchecked=tuple(map(shorten, filter(None, [part.error, *part.unchecked]))),
            findings=tuple(map(_finding, [*part.failures, *part.known])),
        )
        for part in result.parts
    ] or [replace(whole, unchecked=(result.skipped or shorten(result.import_error),))]


def with_checks(run: schema.Run, results: Sequence[OpResult]) -> schema.Run:
    """No time is kept for an op in a dtype that it is wrong in."""
    checks = [check for result in results for check in _checks(result)]
    wrong = {(check.op, check.dtype) for check in checks if check.status == Status.FAILED}
    timings = tuple(timing for timing in run.timings if (timing.op, timing.dtype) not in wrong)
    return replace(run, checks=tuple(checks), timings=timings)
