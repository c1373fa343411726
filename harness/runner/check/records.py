"""Put the results of a check into a run file."""

from collections.abc import Sequence
from dataclasses import replace

from kernelgauge.reports.store import schema
from kernelgauge.runner.check.results import Failure, OpResult, Status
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
        error_map=failure.error_map,
    )


def _checks(name: str, result: OpResult) -> list[schema.CheckRecord]:
    whole = schema.CheckRecord(
        op=name, file=shorten(result.file), status=str(result.status), tolerances=result.tolerances
    )
    return [
        replace(
            whole,
            dtype=part.dtype,
            status=str(part.status),
            mode=part.mode,
            cases=part.cases,
            margin=part.margin if part.cases and not part.failures else None,
            unchecked=tuple(map(shorten, filter(None, [part.error, *part.unchecked]))),
            findings=tuple(map(_finding, [*part.failures, *part.known])),
        )
        for part in result.parts
    ] or [replace(whole, unchecked=(result.skipped,))]


def with_checks(run: schema.Run, names: Sequence[str], results: Sequence[OpResult]) -> schema.Run:
    """No time is kept for an op in a dtype that it is wrong in."""
    checks = [check for pair in zip(names, results, strict=True) for check in _checks(*pair)]
    wrong = {(check.op, check.dtype) for check in checks if check.status == Status.FAILED}
    timings = tuple(timing for timing in run.timings if (timing.op, timing.dtype) not in wrong)
    return replace(run, checks=tuple(checks), timings=timings)
