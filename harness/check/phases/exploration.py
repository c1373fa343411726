"""Run the declaration's own cases and the generated ones, and notice a fallback among them.

A case that launches no Triton kernel is a fallback if some other case of the op does launch one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Final

from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.coverage import Coverage
from kernelgauge.check.failures.log import FindingLog
from kernelgauge.judge.judgement import Effort
from kernelgauge.model.case import Case

_CASES_PER_OTHER_DTYPE: Final = 4  # These are run to learn whether that dtype launches a kernel.


@dataclass(frozen=True)
class Exploration:
    # The cases that launched no kernel. It is empty as soon as any case has launched one.
    without_launch: Sequence[Case] = ()


def explore(
    runner: CaseRunner, log: FindingLog, coverage: Coverage, on_progress: Callable[[float], None]
) -> Exploration:
    """`on_progress` is told the share of the search that is done, after each case."""
    without_launch: list[Case] = []
    for trial, can_shrink in runner.trials():
        if log.failures:
            log.causes.spend(trial, is_costly=runner.budget.is_costly)
        else:
            coverage.add_case(trial)
        on_progress(runner.budget.share_done)
        log.record(trial, shrink=can_shrink)
        if trial.launched_nothing and not runner.expects_launch:
            without_launch.append(trial.sample.case)
        if trial.kernel.forward_launches and log.may_continue:
            _expect_launches(runner, log, without_launch)
            without_launch = []
        if not log.may_continue or log.causes.is_spent:
            break
    log.failures += log.reporter.held_back()
    return Exploration(without_launch)


def find_fallback(runner: CaseRunner, log: FindingLog, exploration: Exploration) -> None:
    """If no case of this dtype launched a kernel, ask whether the op's other dtypes do."""
    if not exploration.without_launch:
        return
    op = replace(runner.op, cases=())
    settings = replace(runner.settings, examples=_CASES_PER_OTHER_DTYPE)
    for dtype in runner.other_dtypes:
        trials = CaseRunner(op, dtype, settings, runner.beat).trials()
        if any(trial.kernel.forward_launches for trial, _ in trials):
            _expect_launches(runner, log, exploration.without_launch)
            return


def _expect_launches(runner: CaseRunner, log: FindingLog, without_launch: Sequence[Case]) -> None:
    """The op does launch kernels, so judge again the earlier cases that launched none."""
    runner.expects_launch = True
    for case in without_launch:
        if log.record(runner.run(case, Effort.SURE)):
            return
