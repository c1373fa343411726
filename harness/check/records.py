"""Put the results of a check into a run file, and take the open findings out of earlier ones."""

import ast
import contextlib
import itertools
import linecache
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Final

from kernelgauge.check.results import OpResult
from kernelgauge.check.wording import shorten
from kernelgauge.model.limits import SizeLimit
from kernelgauge.model.status import Failure, Status
from kernelgauge.reports.store import schema
from kernelgauge.reports.store.errors import ReportError
from kernelgauge.reports.store.runfile import read_run

_MOST_RUNS: Final = 200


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
        source=shorten(str(failure.finding.source or "")),
        error_map=failure.error_map,
        recipe=failure.recipe,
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
            warnings=tuple(map(_finding, part.warnings)),
            cleared=tuple(part.replay.cleared),
        )
        for part in result.parts
    ] or [replace(whole, unchecked=(result.skipped or shorten(result.import_error),))]


def limit_record(op: str, limit: SizeLimit) -> schema.LimitRecord:
    record = schema.LimitRecord(op=op, **limit.as_json())
    return replace(record, source=shorten(record.source), message=shorten(record.message))


def _sources(result: OpResult) -> Iterator[schema.Source]:
    """A search that ended at a failure does not say which lines are never reached."""
    blamed = {failure.finding.source for failure in (*result.failures, *result.known)}
    lines = set(filter(None, blamed)).union(*(part.code.lines for part in result.parts))
    unreached = [] if result.failures else result.lines_never_reached
    for file in sorted({source.file for source in lines}):
        text, wanted = (
            linecache.getlines(file),
            {source.line for source in lines if source.file == file},
        )
        try:
            nodes = list(ast.walk(ast.parse("".join(text))))
        except SyntaxError:  # it was edited during the run
            continue
        spans = [
            range(node.lineno, (node.end_lineno or 0) + 1)
            for node in nodes
            if isinstance(node, ast.FunctionDef)
        ]
        innermost = (min((s for s in spans if at in s), key=len, default=None) for at in wanted)
        for span in sorted(set(filter(None, innermost)), key=lambda found: found.start):
            yield schema.Source(
                op=result.label,
                file=shorten(file),
                first_line=span.start,
                text="".join(text[span.start - 1 : span.stop - 1]),
                unreached=tuple(n.line for n in unreached if n.file == file and n.line in span),
            )


def _newest_first(history: Path) -> Iterator[schema.Run]:
    """A file's name has its time to the second, so only the runs of one second are read at once."""
    files = sorted(history.glob("*.json"), reverse=True)[:_MOST_RUNS]
    for _, same_second in itertools.groupby(files, lambda file: file.name.partition("Z-")[0]):
        runs = []
        for file in same_second:
            with contextlib.suppress(ReportError):  # the report says so
                runs.append(read_run(file))
        yield from sorted(runs, key=lambda run: run.time, reverse=True)


def open_findings(history: Path, ops: Collection[str]) -> tuple[tuple[str, str], ...]:
    """The op and the recipe of each finding in a history that no later check has passed."""
    found: dict[tuple[str, str], None] = {}
    passed: set[tuple[str, str]] = set()  # ops and dtypes, in the runs that were read so far
    unsettled: dict[str, set[str]] = {}  # by op, the dtypes that have not passed in those
    for run in _newest_first(history):
        if all(unsettled.get(op) == set() for op in ops):
            break
        checks = [check for check in run.checks if check.op in ops and check.dtype]
        for check in checks:
            dtypes = unsettled.setdefault(check.op, set())
            if check.status in (Status.PASSED, Status.KNOWN):
                passed.add((check.op, check.dtype))
                dtypes.discard(check.dtype)
            elif (check.op, check.dtype) not in passed:
                dtypes.add(check.dtype)
                found |= {(check.op, each.recipe): None for each in check.findings if each.recipe}
    return tuple(found)


def with_checks(run: schema.Run, results: Sequence[OpResult]) -> schema.Run:
    """No time is kept for a dtype in which the op failed."""
    checks = [check for result in results for check in _checks(result)]
    wrong = {(check.op, check.dtype) for check in checks if check.status == Status.FAILED}
    timings = tuple(timing for timing in run.timings if (timing.op, timing.dtype) not in wrong)
    sources = tuple(source for result in results for source in _sources(result))
    found = (limit_record(result.label, limit) for result in results for limit in result.limits)
    limits = tuple({limit.key: limit for limit in (*run.limits, *found)}.values())
    return replace(run, checks=tuple(checks), timings=timings, sources=sources, limits=limits)
