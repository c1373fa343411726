"""The one line that sums a report up, in the terminal, the Markdown, the page and the JSON."""

from kernelgauge.exit_codes import ExitCode
from kernelgauge.reports.render.invocation import Invocation
from kernelgauge.reports.store.history import NIGHT
from kernelgauge.reports.store.metrics import plural
from kernelgauge.reports.verdicts.outcome import Outcome, Verdict

_NOT_ALL_CHECKED = "No regression found, but not everything was checked"
_RECORDED_RUN_HEADLINES = {
    ExitCode.INTERRUPTED: "Interrupted, so not everything was checked",
    ExitCode.ERROR: "Error: not every op could be run",
    ExitCode.FAILED: "This run has findings",
    ExitCode.UNCHECKED: _NOT_ALL_CHECKED,
}


def headline(outcome: Outcome, invocation: Invocation) -> str:
    clauses = []
    if invocation.is_worse_than(outcome):
        clauses.append(_RECORDED_RUN_HEADLINES[invocation.recorded_code])
    if broken := _count_broken(outcome):
        clauses.append(broken)
    if not clauses:
        clauses.append(_nothing_broke(outcome))
    if caveat := _device_time_caveat(outcome):
        clauses.append(caveat)
    return "; ".join(clauses)


def _count_broken(outcome: Outcome) -> str:
    counts = []
    if failing := {problem.op for problem in outcome.failures}:
        counts.append(f"{plural(len(failing), 'op')} failing")
    if regressed := {row.series.op for row in outcome.regressions}:
        counts.append(f"{plural(len(regressed), 'op')} regressed")
    return ", ".join(counts)


def _nothing_broke(outcome: Outcome) -> str:
    if outcome.unchecked:
        return _NOT_ALL_CHECKED
    if any(row.shared for row in outcome.rows):
        return "No regression found, but the machine may have changed some times"
    if outcome.rows and all(row.verdict is Verdict.NEW for row in outcome.rows):
        return "First run: nothing to compare with yet"
    return "No regression found"


def _device_time_caveat(outcome: Outcome) -> str:
    """A GPU's last run stays in a report for a while, so its times may be older than the rest."""
    timed = [
        run.time
        for run in outcome.latest
        if any(timing.clock == "device" for timing in run.timings)
    ]
    if not timed:
        return "no device time was taken"
    if max(run.time for run in outcome.latest) - max(timed) > NIGHT:
        return f"no device time was taken since {max(timed):%Y-%m-%d}"
    return ""
