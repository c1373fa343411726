"""Check an op at the sizes of its workloads: their values, their addresses and their headroom."""

from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.coverage import Coverage
from kernelgauge.check.failures.log import FindingLog
from kernelgauge.check.summaries import LimitSummary, WorkloadSummary
from kernelgauge.model.status import SlicedWorkload
from kernelgauge.trial.ledger import label_of
from kernelgauge.trial.obligations import NOT_REACHED
from kernelgauge.trial.workloads.values import WorkloadValues


def judge_values(runner: CaseRunner, log: FindingLog, coverage: Coverage) -> WorkloadSummary:
    """Judge each workload in full or in slices, and stop at the first that fails."""
    if not runner.settings.workloads:
        return WorkloadSummary()
    ledger = runner.ledger
    judged = 0
    sliced: list[SlicedWorkload] = []
    not_judged: list[tuple[str, str]] = []
    for workload in runner.workloads():
        label = label_of(workload.case)
        if runner.budget.cut_short:
            ledger.workloads[label] = ["the time budget was spent"]
        elif not ledger.gaps and _fails(workload, log, coverage):
            break
        if reasons := ledger.workloads.get(label, [NOT_REACHED]):
            not_judged.append((label, "; ".join(reasons)))
        else:
            judged += 1
            if workload.sliced:
                sliced.append(workload.sliced)
    return WorkloadSummary(judged, sliced, not_judged)


def _fails(workload: WorkloadValues, log: FindingLog, coverage: Coverage) -> bool:
    for trial in workload.trials():
        coverage.add_code(trial)
        if log.record(trial, shrink=False, diagnose=False):
            return True
        del trial  # Its tensors must leave the card before the next trial runs.
    return False


def run_dry(runner: CaseRunner, log: FindingLog) -> int:
    """Check the addresses and grids at each workload. Return how many workloads that covered."""
    # The advice on an approximation runs real cases later. A dry run would spoil those, since it
    # leaves tensors with no data in the op's caches.
    if any(failure.finding.approximates for failure in log.failures):
        return 0
    covered = 0
    for trial in runner.dry_runs():
        if not trial.unchecked:
            covered += 1
        if log.record(trial, shrink=False):
            break
    return covered


def find_limits(runner: CaseRunner, log: FindingLog) -> LimitSummary:
    """Grow each size until the op overflows or exceeds a grid limit."""
    if runner.budget.cut_short:  # The op is unchecked already.
        return LimitSummary()
    found = runner.size_limits()
    for trial in found.trials:
        if log.record(trial, shrink=False, diagnose=False) and not log.may_continue:
            break
    return LimitSummary(found.limits, found.unchecked)
