"""The sentences that the terminal, the Markdown and the HTML share."""

import re
from collections import Counter
from collections.abc import Sequence

from kernelgauge.reports.store.metrics import (
    format_change,
    format_value,
    metric_of,
    plural,
)
from kernelgauge.reports.store.schema import FindingRecord, Note, Run
from kernelgauge.reports.verdicts.outcome import (
    Checked,
    Onset,
    Outcome,
    Row,
    Verdict,
)

MOST_NAMES = 12
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def tally(outcome: Outcome) -> str:
    accepted = Counter(row.verdict.value for row in outcome.rows if row.accepted)
    parts = []
    for verdict, count in outcome.counts.items():
        if accepted[verdict]:
            parts.append(f"{count:,} {verdict} ({accepted[verdict]:,} accepted)")
        elif count:
            parts.append(f"{count:,} {verdict}")
    series = f"{len(outcome.rows):,} series: {', '.join(parts)}" if parts else "No series"
    if not outcome.checks:
        return f"{series}."
    passed = sum(checked.check.status == "passed" for checked in outcome.checks)
    return f"{series}. {passed:,} of {plural(len(outcome.checks), 'check')} passed."


def provenance(outcome: Outcome) -> str:
    last = outcome.latest[-1]
    if outcome.base:
        return f"{run_name(outcome.base)} against {run_name(last)}"
    branch = f" on {last.branch}" if last.branch else ""
    return f"{plural(outcome.run_count, 'run')}, up to {run_name(last)}{branch}"


def run_name(run: Run) -> str:
    time = f"{run.time:%Y-%m-%d %H:%M %Z}"
    if not run.commit:
        return time
    return f"{short(run.commit)}{'+changes' if run.dirty else ''} ({time})"


def short(commit: str) -> str:
    return commit[:8] if len(commit) >= 40 else commit


def label(row: Row) -> str:
    return "accepted" if row.accepted else row.verdict.value


def subject(row: Row) -> str:
    name = metric_of(row.series.metric).label
    if row.estimate:
        name += " (estimate)"
    return f"{name} of {row.series.kernel}" if row.series.kernel else name


def figures(row: Row) -> str:
    before, after = (format_value(value, row.series.metric) for value in (row.before, row.after))
    return f"{before} → {after}" if before and after else before or after


def change(row: Row) -> str:
    if row.series.metric in ("host_growth", "tensor_cores") or (row.exact and not row.change):
        return ""
    return format_change(row.change)


def interval(row: Row) -> str:
    return " to ".join(map(format_change, row.interval)) if row.interval else ""


def move(row: Row) -> str:
    """Such as "launches 1 → 2 (+100%)"."""
    text = f"{subject(row)} {figures(row)}"
    size = ", 95% interval ".join(filter(None, (change(row), interval(row))))
    return f"{text} ({size})" if size else text


def first_line(finding: FindingRecord) -> str:
    message = finding.message.strip().partition("\n")[0]
    return f"{finding.kind}: {message}"


def is_unmeasured(note: Note) -> bool:
    """Whether a benchmark's note says that something of an op could not be measured."""
    return bool(note.op) and note.level not in ("finding", "info")


def is_lost(row: Row) -> bool:
    """Whether a series that can no longer be matched leaves its op unchecked."""
    return row.lost and not row.accepted


def missing_ops(outcome: Outcome) -> list[str]:
    absent = (row.series.op for row in outcome.rows if row.verdict is Verdict.MISSING)
    return list(dict.fromkeys(absent))


def creeping(outcome: Outcome) -> list[str]:
    return [creep(checked) for checked in outcome.checks if checked.creep is not None]


def since(onset: Onset | None) -> str:
    if onset is None:
        return ""
    days = dict.fromkeys(f"{time:%Y-%m-%d}" for time in (onset.after_time, onset.by_time))
    text = " to ".join(days)
    if onset.after_commit and onset.after_commit == onset.by_commit:
        text += f", both at {short(onset.by_commit)}"
    elif onset.after_commit and onset.by_commit:
        text = f"{short(onset.after_commit)}..{short(onset.by_commit)} ({text})"
    return "; ".join([text, *onset.environment])


def creep(checked: Checked) -> str:
    check = checked.check
    name = " ".join(filter(None, (check.op, check.dtype)))
    return (
        f"{name}: the largest error has grown from {checked.creep:.0%} "
        f"to {check.margin:.0%} of the allowance"
    )


def tolerances(outcome: Outcome) -> list[str]:
    checks = [checked.check for checked in outcome.checks]
    lines = (f"{check.op}: {text}" for check in checks for text in check.tolerances)
    return list(dict.fromkeys(lines))


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot redraw a terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def names(ops: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(ops))
    return ", ".join(distinct) if len(distinct) <= MOST_NAMES else plural(len(distinct), "op")
