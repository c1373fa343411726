"""Look everywhere for a known fault before calling its `kg.known` stale."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Final

import torch

from kernelgauge.check import beyond
from kernelgauge.check.cases import CaseRunner
from kernelgauge.check.settings import CheckSettings
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.gpus import targets_of
from kernelgauge.model.op import Op, OpRef
from kernelgauge.model.options import Known, holds
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import triage
from kernelgauge.trial.workloads.dry_runs import compile_for, workload_cases

# What can be ruled out at a workload without its values. `bench` may find other kinds there.
_SEEN_IN_A_DRY_RUN: Final = (None, Kind.OVERFLOW, Kind.GRID_LIMIT, Kind.COMPILE)


@dataclass(frozen=True)
class KnownSearch:
    """Where a known fault showed; or, with no trial, whether it surely would have."""

    trial: Trial | None = None
    finding: Finding | None = None
    applied: bool = False  # its `when` held in some case that could have shown it
    complete: bool = True  # no such case went unchecked, and no search was cut short


def could_show(rule: Known, trial: Trial) -> bool:
    has_values = bool(trial.sample.steps)
    return holds(rule.when, trial.sample.case.params) and (
        has_values or rule.kind in _SEEN_IN_A_DRY_RUN
    )


def search_for(
    rule: Known,
    op: Op,
    dtypes: Sequence[torch.dtype],
    settings: CheckSettings,
    beat: Callable[[], None],
    ref: OpRef | None,
) -> KnownSearch:
    """Search `dtypes` in full, then compile as `bench` does. Other findings are passed over."""
    settings = replace(settings, examples=None)
    runners = [CaseRunner(op, dtype, settings, beat, ref) for dtype in dtypes]
    if settings.seed:  # A rare fault that the default seed shows is not gone for another's luck.
        runners += [
            CaseRunner(op, each, replace(settings, seed=0), beat, ref) for each in op.dtypes
        ]

    def trials() -> Iterator[Trial]:
        # It may be there for a warning, and those take few cases.
        for runner in (CaseRunner(op, dtype, settings, beat, ref) for dtype in op.dtypes):
            for question in beyond.questions(op, runner.openers):
                with contextlib.suppress(DeclarationError):
                    answers = beyond.answers(question, runner)
                    yield from (trial for trial in answers if rule in triage(op, trial).known)
        for runner in runners:
            runner.expects_launch = rule.kind is Kind.FALLBACK
            yield from (trial for trial, _ in runner.trials())
            yield from runner.guarantee_trials(early=False)
            for workload in runner.workloads() if settings.workloads else ():
                yield from workload.trials()
            yield from runner.dry_runs()
            if op.workloads and rule.kind in (None, Kind.OVERFLOW, Kind.GRID_LIMIT):
                yield from runner.size_limits().trials
        for dtype in op.dtypes if rule.kind in (None, Kind.COMPILE) else ():
            for case in workload_cases(op, dtype):
                if holds(rule.when, case.params):
                    yield from (compile_for(op, case, arch) for arch in targets_of(op.gpus))

    applied, complete = False, True
    for trial in trials():
        if finding := triage(op, trial).known.get(rule):
            return KnownSearch(trial, finding)
        if could_show(rule, trial):
            applied, complete = True, complete and not trial.unchecked
    cut_short = any(runner.budget.cut_short for runner in runners)
    return KnownSearch(applied=applied, complete=complete and not cut_short)
