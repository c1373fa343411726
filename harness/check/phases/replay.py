"""Run the cases that failed in earlier checks, before any new ones."""

from collections.abc import Sequence

from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.coverage import Coverage
from kernelgauge.check.failures.earlier import OpenFindings, earlier_failures
from kernelgauge.check.failures.log import FindingLog
from kernelgauge.check.summaries import ReplaySummary
from kernelgauge.model.case import Case
from kernelgauge.model.errors import DeclarationError


def earlier_cases(runner: CaseRunner, open_findings: OpenFindings) -> list[Case]:
    """The distinct failing cases in the folder of bundles and in the history."""
    settings = runner.settings
    found_on = settings.device if settings.is_paired else None
    bundled = earlier_failures(runner.op, runner.dtype, settings.bundles, found_on)
    return list({repr(case): case for case in (*bundled, *open_findings.cases)}.values())


def replay_earlier(
    runner: CaseRunner, log: FindingLog, coverage: Coverage, cases: Sequence[Case]
) -> ReplaySummary:
    """These cases are extra: the search still runs all the cases that its seed gives."""
    replayed, fails_again = 0, False
    for case in cases:
        try:
            trial = runner.run(case, runner.effort)
        except DeclarationError:  # The builder has changed. The search will say if it is faulty.
            continue
        replayed += 1
        coverage.add_engine(trial)
        if trial.unchecked:
            runner.ledger.add_gap(f"an earlier failure could not be replayed: {trial.unchecked}")
        fails_again |= log.record(trial)
        if not log.may_continue:
            break
    return ReplaySummary(replayed, fails_again)
