"""Test the guarantees that an op declares, and probe those that it does not."""

import contextlib

from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.coverage import Coverage
from kernelgauge.check.failures.log import FindingLog
from kernelgauge.model.errors import DeclarationError


def check_declared(runner: CaseRunner, log: FindingLog, coverage: Coverage, *, early: bool) -> None:
    """The `early` trials are those that must be the op's first calls in the process."""
    for trial in runner.guarantee_trials(early=early):
        guarantee = trial.sample.case.guarantee
        coverage.add_engine(trial)
        has_failed = log.record(trial, shrink=not early)
        coverage.add_guarantee(trial)
        if guarantee and trial.unchecked:
            coverage.forget_guarantee(guarantee)
        # A fault in an ordinary call would fail the other guarantees too.
        if has_failed and not (guarantee and log.may_continue):
            return


def probe_undeclared(runner: CaseRunner, coverage: Coverage) -> None:
    """Neither a guarantee that the op never promised nor a probe that cannot run is a finding."""
    if not runner.tries_undeclared:
        return
    with contextlib.suppress(DeclarationError):
        for trial in runner.probes():
            coverage.add_guarantee(trial)
