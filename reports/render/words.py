"""The sentences that the terminal, the Markdown and the HTML share."""

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kernelgauge.reports.store.metrics import (
    format_change,
    format_value,
    metric_of,
    plural,
)
from kernelgauge.reports.store.schema import Run
from kernelgauge.reports.store.series import hardware_of
from kernelgauge.reports.verdicts.outcome import (
    Checked,
    Onset,
    Outcome,
    Problem,
    Row,
    Verdict,
)

_MODES = {
    "hardware": "checked on a GPU",
    "emulated": "checked in the emulator, not on a GPU",
    "native": "checked on the CPU, with no Triton launch",
}
MOST_NAMES = 12
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Coverage:
    measured: tuple[str, ...]
    modelled: tuple[str, ...]
    left_out: tuple[str, ...]  # beyond what the outcome calls unchecked


def headline(outcome: Outcome) -> str:
    failing = len({problem.op for problem in outcome.failures})
    regressed = len({row.series.op for row in outcome.regressions})
    parts = [f"{plural(failing, 'op')} failing"] if failing else []
    parts += [f"{plural(regressed, 'op')} regressed"] if regressed else []
    if parts:
        return ", ".join(parts)
    if outcome.unchecked:
        return "No regression found, but not everything was checked"
    if any(row.shared for row in outcome.rows):
        return "No regression found, but the machine may have moved some times"
    if outcome.rows and all(row.verdict is Verdict.NEW for row in outcome.rows):
        return "First run: nothing to compare with yet"
    return "No regression found"


def tally(outcome: Outcome) -> str:
    parts = [f"{count:,} {verdict}" for verdict, count in outcome.counts.items() if count]
    if accepted := sum(bool(row.accepted) for row in outcome.rows):
        parts[0] += f" ({accepted:,} accepted)"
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
    return f"{short(run.commit)}{'+changes' * run.dirty} ({time})" if run.commit else time


def short(commit: str) -> str:
    return commit[:8] if len(commit) >= 40 else commit


def label(row: Row) -> str:
    return "accepted" if row.accepted else row.verdict.value


def subject(row: Row) -> str:
    name = metric_of(row.series.metric).label + " (estimate)" * row.estimate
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
    size = ", 95% interval ".join(filter(None, (change(row), interval(row))))
    return f"{subject(row)} {figures(row)}" + f" ({size})" * bool(size)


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


def bisect_command(outcome: Outcome, op: str, onset: Onset | None, metric: str = "") -> str:
    """What finds the commit within the range of a finding, or of a metric's regression."""
    if outcome.comparison or onset is None or onset.drift:
        return ""
    ends = (onset.after_commit, onset.by_commit)
    runs = [run for run in outcome.latest if not run.machine.runtime]  # not pytest-benchmark's
    if not (runs and all(ends)) or ends[0] == ends[1]:
        return ""
    files = (f"{c.file}::{op}" for run in runs for c in run.checks if c.op == op and c.file)
    target = next((run.targets[op] for run in runs if op in run.targets), next(files, op))
    options = ["--good", short(ends[0]), "--bad", short(ends[1])] + ["--metric", metric] * bool(
        metric
    )
    return shlex.join(["kernelgauge", "bisect", "./" * target.startswith("-") + target, *options])


def bisect_row(outcome: Outcome, row: Row) -> str:
    command = bisect_command(outcome, row.series.op, row.onset, row.series.metric)
    return command if row.verdict is Verdict.REGRESSED else ""


def bisect_problem(outcome: Outcome, problem: Problem) -> str:
    failing = problem.state in ("new", "standing")
    return bisect_command(outcome, problem.op, problem.onset) if failing else ""


def creep(checked: Checked) -> str:
    check = checked.check
    name = " ".join(filter(None, (check.op, check.dtype)))
    return (
        f"{name}: the largest error has crept from {checked.creep:.0%} "
        f"to {check.margin:.0%} of the allowance"
    )


def tolerances(outcome: Outcome) -> list[str]:
    checks = [checked.check for checked in outcome.checks]
    return list(dict.fromkeys(f"{c.op}: {text}" for c in checks for text in c.tolerances))


def coverage(outcome: Outcome) -> Coverage:
    timed, modes, left_out = defaultdict(list), defaultdict(list), []
    for run in outcome.latest:
        for timing in run.timings:
            timed[timing.clock, hardware_of(run.machine, timing.clock)].append(timing.op)
    for checked in outcome.checks:
        check = checked.check
        if check.status in ("passed", "failed", "known"):
            modes[check.mode].append(check.op)
        if check.status in ("passed", "failed", "known", "skipped"):
            reasons = check.unchecked or ("skipped",) * (check.status == "skipped")
            left_out += [f"{check.op}: {reason}" for reason in reasons]
    measured = [
        f"{clock} time{' with launches stubbed' * (clock == 'host')} on {hardware}: {names(ops)}"
        for (clock, hardware), ops in timed.items()
    ]
    modelled: list[str] = []
    for mode, ops in modes.items():
        side = modelled if mode == "emulated" else measured
        side.append(f"{_MODES.get(mode, mode)}: {names(ops)}")
    if costed := [cost.op for run in outcome.latest for cost in run.costs]:
        modelled.append(f"costs counted from a dry run and the compiler: {names(costed)}")
    if not any(clock == "device" for clock, _ in timed):
        left_out.insert(0, "no time was taken with a GPU's own clock")
    if not outcome.checks:
        left_out.insert(0, "the runs hold no correctness checks")
    return Coverage(tuple(measured), tuple(modelled), tuple(dict.fromkeys(left_out)))


def printable(text: str) -> str:
    """With control characters spelt out, so that a name cannot redraw a terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def names(ops: Sequence[str]) -> str:
    each = list(dict.fromkeys(ops))
    return ", ".join(each) if len(each) <= MOST_NAMES else plural(len(each), "op")
