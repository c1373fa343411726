"""Search one op in one dtype for a failing case: the order of the phases, and their result."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.coverage import Coverage
from kernelgauge.check.failures.earlier import OpenFindings
from kernelgauge.check.failures.log import FindingLog
from kernelgauge.check.phases import guarantees, workloads
from kernelgauge.check.phases.beyond import look_beyond
from kernelgauge.check.phases.exploration import Exploration, explore, find_fallback
from kernelgauge.check.phases.real_cases import judge_real_cases
from kernelgauge.check.phases.replay import earlier_cases, replay_earlier
from kernelgauge.check.phases.sanitize import run_sanitizer
from kernelgauge.check.phases.settlement import require_tolerances_apply, settle
from kernelgauge.check.phases.shared_keys import SharedKeys, check_shared_keys
from kernelgauge.check.phases.stale import StaleRules, could_show, find_stale
from kernelgauge.check.results import DtypeResult
from kernelgauge.check.settings import CheckSettings
from kernelgauge.judge.judgement import Effort
from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import Op, OpRef, dtype_name
from kernelgauge.model.options import Known
from kernelgauge.trial.approximation import with_advice
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import Triage
from kernelgauge.trial.workloads.ranges import require_ranges_fit


@dataclass(frozen=True)
class Progress:
    share: float  # of the search, from 0 to 1
    shrinking: bool = False


class Search:
    """A phase takes trials from the runner, reports them to the log, and returns its own record.

    Only this class puts a `DtypeResult` together.
    """

    def __init__(
        self,
        op: Op,
        dtype: torch.dtype,
        settings: CheckSettings,
        report: Callable[[Progress], None] = lambda _: None,
        watch: Callable[[Trial, bool], None] = lambda trial, can_build: None,
        ref: OpRef | None = None,
        *,
        uses_idle_cores: bool = False,
    ) -> None:
        """`watch` is shown each trial that could fail the op, and whether its case builds it.

        `ref` lets other processes load the op. Trials that ran on the pool's idle cores come back
        with no tensors, so leave `uses_idle_cores` off if `watch` needs those.
        """
        self._report, self._watch = report, watch
        self._progress = Progress(0.0)
        runner = CaseRunner(op, dtype, settings, self._beat, ref, uses_idle_cores=uses_idle_cores)
        self._runner = runner
        self._log = FindingLog(runner, self._on_trial, self._on_shrink)
        self._coverage = Coverage(runner.ledger, on_a_gpu=runner.platform.device.type == "cuda")
        self._shared_keys = SharedKeys(op, partial(runner.run, effort=Effort.SURE))
        label = ref.label if ref else op.name
        recipes = [recipe for owner, recipe in settings.open_findings if owner == label]
        self._open_findings = OpenFindings(op, dtype, recipes)
        self._applied: set[Known] = set()  # the rules whose fault some trial could have shown
        self._finished = DtypeResult(dtype_name(dtype))  # what the finished phases have returned

    @property
    def failure_count(self) -> int:
        return len(self._log.failures) + len(self._finished.failures)

    def result_so_far(self) -> DtypeResult:
        """What to report if the search is interrupted now."""
        finished, log, coverage = self._finished, self._log, self._coverage
        return replace(
            finished,
            failures=[*log.failures, *finished.failures],
            known=list(log.known),
            warnings=list(log.warnings),
            lost_process=log.lost_process,
            searched=coverage.cases,
            code=coverage.code,
            configs=coverage.configs,
            guarantees=dict(coverage.guarantees),
            notes=[*coverage.notes, *finished.notes],
        )

    def run(self) -> DtypeResult:
        started = time.monotonic()
        try:
            self._run_phases()
        except UsageError as error:
            if not self._log.failures:  # Otherwise the error comes up once the failures are fixed.
                self._keep(error=str(error))
        self._keep(
            replay=replace(self._finished.replay, cleared=self._open_findings.cleared),
            reproduced=frozenset(rule.reason for rule in self._log.reproduced),
            seconds=time.monotonic() - started,
        )
        return self.result_so_far()

    def _run_phases(self) -> None:
        """Most phases run only while nothing has failed. Three also look for further causes."""
        runner, log, coverage = self._runner, self._log, self._coverage
        op, platform = runner.op, runner.platform
        # The earlier failures are read before this search writes bundles of its own.
        earlier = earlier_cases(runner, self._open_findings)
        with platform.host(op):
            require_ranges_fit(op, runner.ref, runner.dtype, platform, runner.settings.memory_cap)
            guarantees.check_declared(runner, log, coverage, early=True)
            if log.may_continue:
                judge_real_cases(runner, log)
            if log.may_continue:
                self._keep(replay=replay_earlier(runner, log, coverage, earlier))
            exploration = Exploration()
            if log.may_continue:
                exploration = explore(runner, log, coverage, self._on_progress)
            if not log.failures:
                guarantees.check_declared(runner, log, coverage, early=False)
            if not log.failures:
                find_fallback(runner, log, exploration)
            if not log.failures:
                self._keep(workloads=workloads.judge_values(runner, log, coverage))
            if not log.failures:
                check_shared_keys(runner, log, self._shared_keys)
            if not log.failures:
                # These follow all that decides the verdict, since they may spoil the op's state.
                guarantees.probe_undeclared(runner, coverage)
                look_beyond(runner, log, coverage)
            if log.may_continue:
                # A dry run comes late, since it leaves tensors with no data in the op's caches.
                dry_runs = workloads.run_dry(runner, log)
                self._keep(workloads=replace(self._finished.workloads, dry_runs=dry_runs))
            if not log.failures:
                self._keep(limits=workloads.find_limits(runner, log))
            if not log.failures:
                self._keep(notes=run_sanitizer(runner, log))
            if not log.failures:
                self._conclude(find_stale(runner, log, self._applied))

    def _conclude(self, stale: StaleRules) -> None:
        finished = self._finished
        self._keep(failures=list(stale.failures))
        obligations = settle(self._runner, finished.limits, stale)
        is_unchecked = bool(obligations.sentences)
        notes = self._coverage.closing_notes(finished.dtype, is_unchecked=is_unchecked)
        self._keep(obligations=obligations, notes=[*finished.notes, *notes])
        if not self._log.known:  # A known fault may have kept an output from appearing.
            require_tolerances_apply(self._runner)

    def advised(self, result: DtypeResult) -> DtypeResult:
        """Add the advice on approximations to what `run` returned. That may take more searches."""
        runner = self._runner

        def trials_of(op: Op) -> Iterator[Trial]:
            changed = CaseRunner(op, runner.dtype, runner.settings, self._beat)
            return (trial for trial, _ in changed.trials())

        with runner.platform.host(runner.op):
            return replace(result, failures=with_advice(runner.op, result.failures, trials_of))

    def _keep(self, **records: Any) -> None:
        self._finished = replace(self._finished, **records)

    def _on_trial(self, trial: Trial, verdict: Triage, can_build: bool) -> None:
        self._watch(trial, can_build)
        self._open_findings.note(trial, verdict)
        self._shared_keys.note(trial)
        self._applied.update(rule for rule in verdict.applicable if could_show(rule, trial))

    def _on_progress(self, share: float) -> None:
        self._progress = Progress(share)

    def _on_shrink(self) -> None:
        self._progress = Progress(self._progress.share, shrinking=True)

    def _beat(self) -> None:
        self._report(self._progress)
