"""Find the `kg.known` rules whose fault no longer shows, after looking for it everywhere."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Final

from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.failures.log import FindingLog
from kernelgauge.check.phases import beyond
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.gpus import targets_of
from kernelgauge.model.op import dtype_name
from kernelgauge.model.options import Known, holds
from kernelgauge.model.status import Failure
from kernelgauge.trial.failures import failure_of
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import triage
from kernelgauge.trial.workloads.dry_runs import compile_for, workload_cases

# The kinds that a dry run can rule out at a workload. `bench` may find other kinds there.
_SEEN_IN_A_DRY_RUN: Final = (None, Kind.OVERFLOW, Kind.GRID_LIMIT, Kind.COMPILE)


@dataclass(frozen=True)
class StaleRules:
    # These are not in the log. They end no search, and the other engine may still overturn them.
    failures: Sequence[Failure] = ()
    # For each rule, why it could not be settled. The list is empty if it was.
    open_by_topic: Mapping[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class _FaultSearch:
    """The trial in which a known fault showed, or else how thoroughly it was looked for."""

    trial: Trial | None = None
    finding: Finding | None = None
    applied: bool = False  # The rule's `when` held in some case that could have shown the fault.
    complete: bool = True  # No such case was unchecked, and no search was cut short.


def could_show(rule: Known, trial: Trial) -> bool:
    has_values = bool(trial.sample.steps)
    return holds(rule.when, trial.sample.case.params) and (
        has_values or rule.kind in _SEEN_IN_A_DRY_RUN
    )


def find_stale(runner: CaseRunner, log: FindingLog, applied: Collection[Known]) -> StaleRules:
    """`applied` has the rules whose fault some case of the search could have shown."""
    failures = []
    open_by_topic: dict[str, list[str]] = {}
    for rule in runner.op.known:
        topic = f"known: {rule.reason}"
        open_by_topic[topic] = []
        # A warning about rounding rests on one case, so it comes and goes with the seed.
        if rule in log.reproduced or rule.kind is Kind.ROUNDING:
            continue
        found = _search_for(rule, runner)
        if found.trial and found.finding:
            log.reproduced.add(rule)
            if found.trial.sample.case.dtype == runner.dtype:
                log.known.append(failure_of(found.trial, found.finding, rule.reason))
            continue
        complete = found.complete and not (runner.budget.cut_short or runner.ledger.gaps)
        if complete and (found.applied or rule in applied):
            message = f"the known fault no longer shows, so remove its kg.known: {rule.reason}"
            finding = Finding(Kind.STALE_KNOWN, message, rule.reason)
            failures.append(Failure(finding, dtype_name(runner.dtype)))
        else:
            gap = f"no case could show the known fault: {rule.reason}"
            open_by_topic[topic] = [gap]
            runner.ledger.add_gap(gap)
    return StaleRules(failures, open_by_topic)


def _search_for(rule: Known, finished: CaseRunner) -> _FaultSearch:
    """Run whatever the `finished` search has left out. Other findings are ignored."""
    op, beat, ref = finished.op, finished.beat, finished.ref
    dtypes = finished.other_dtypes
    if finished.settings.examples is not None:  # This dtype has not had a full search either.
        dtypes.append(finished.dtype)
    settings = replace(finished.settings, examples=None)
    searches = [CaseRunner(op, dtype, settings, beat, ref) for dtype in dtypes]
    if settings.seed:  # A rare fault that the default seed shows is not gone if another misses it.
        default_seed = replace(settings, seed=0)
        searches += [CaseRunner(op, dtype, default_seed, beat, ref) for dtype in op.dtypes]

    def trials() -> Iterator[Trial]:
        # The rule may be there for a warning. Those take few cases, so they come first.
        for dtype in op.dtypes:
            yield from _warnings_under(rule, CaseRunner(op, dtype, settings, beat, ref))
        for runner in searches:
            yield from _whole_search(rule, runner)
        if rule.kind in (None, Kind.COMPILE):  # Compile as `bench` does.
            for dtype in op.dtypes:
                for case in workload_cases(op, dtype):
                    if holds(rule.when, case.params):
                        yield from (compile_for(op, case, arch) for arch in targets_of(op.gpus))

    applied, complete = False, True
    for trial in trials():
        if finding := triage(op, trial).known.get(rule):
            return _FaultSearch(trial, finding)
        if could_show(rule, trial):
            applied, complete = True, complete and not trial.unchecked
    cut_short = any(runner.budget.cut_short for runner in searches)
    return _FaultSearch(applied=applied, complete=complete and not cut_short)


def _warnings_under(rule: Known, runner: CaseRunner) -> Iterator[Trial]:
    for departure in beyond.departures(runner.op, runner.opening_cases):
        with contextlib.suppress(DeclarationError):
            for trial in beyond.trials_of(departure, runner):
                if rule in triage(runner.op, trial).known:
                    yield trial


def _whole_search(rule: Known, runner: CaseRunner) -> Iterator[Trial]:
    runner.expects_launch = rule.kind is Kind.FALLBACK
    yield from (trial for trial, _ in runner.trials())
    yield from runner.guarantee_trials(early=False)
    if runner.settings.workloads:
        for workload in runner.workloads():
            yield from workload.trials()
    yield from runner.dry_runs()
    if runner.op.workloads and rule.kind in (None, Kind.OVERFLOW, Kind.GRID_LIMIT):
        yield from runner.size_limits().trials
