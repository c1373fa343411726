"""An outcome as plain data: the document in report.json."""

from dataclasses import asdict
from typing import Any

from kernelgauge.reports.render import words
from kernelgauge.reports.render.headline import headline
from kernelgauge.reports.render.invocation import Invocation
from kernelgauge.reports.verdicts.outcome import Onset, Outcome, Row

FORMAT = "kernelgauge-report"
VERSION = 1


def summarise(outcome: Outcome, invocation: Invocation) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "headline": headline(outcome, invocation),
        "exit_code": int(invocation.exit_code(outcome)),
        "runs": outcome.run_count,
        "commit": outcome.latest[-1].commit,
        "threshold": outcome.threshold,
        "counts": outcome.counts,
        "series": [describe_row(row) for row in outcome.rows],
        "findings": [
            {
                "op": problem.op,
                "hardware": problem.hardware,
                "state": problem.state,
                **_fields(problem.finding, without="error_map"),
                **_describe_onset(problem.onset),
            }
            for problem in outcome.problems
        ],
        "checks": [
            {
                **_fields(checked.check, without="findings"),
                "hardware": checked.hardware,
                "margin_crept_from": checked.creep,
            }
            for checked in outcome.checks
        ],
        "limits": [
            {
                **asdict(limited.limit),
                "shrunk_from": limited.shrunk_from and asdict(limited.shrunk_from),
            }
            for limited in outcome.limits
        ],
        "unchecked": outcome.unchecked,
        "notes": outcome.notes,
        "skipped_files": [words.printable(sentence) for sentence in outcome.skipped],
    }


def describe_row(row: Row) -> dict[str, Any]:
    low, high = row.interval or (None, None)
    return {
        "name": row.series.name,
        **row.series._asdict(),
        "hardware": row.hardware,
        "verdict": row.verdict.value,
        "before": row.before,
        "after": row.after,
        "change": row.change,
        "change_low": low,
        "change_high": high,
        "exact": row.exact and not row.estimate,
        "reason": row.reason,
        "advice": row.advice or None,
        "accepted": row.accepted or None,
        "lost": row.lost,
        **_describe_onset(row.onset),
    }


def _fields(record: object, without: str) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if name != without}


def _describe_onset(onset: Onset | None) -> dict[str, Any]:
    return {
        "after_commit": onset and onset.after_commit,
        "by_commit": onset and onset.by_commit,
        "after_time": onset and onset.after_time,
        "by_time": onset and onset.by_time,
        "drift": bool(onset and onset.drift),
        "version_changes": list(onset.environment) if onset else [],
    }
