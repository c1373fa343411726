"""Search one op in one dtype for a failing case."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

import torch

from kernelgauge import bridge
from kernelgauge.check import beyond, stale
from kernelgauge.check.approximation import with_advice
from kernelgauge.check.budget import FEWEST_CASES
from kernelgauge.check.cases import CaseRunner
from kernelgauge.check.causes import Causes
from kernelgauge.check.coverage import SearchCoverage, require_tolerances_apply
from kernelgauge.check.earlier import OpenFindings, earlier_failures
from kernelgauge.check.reporting import Reporter
from kernelgauge.check.results import DtypeResult
from kernelgauge.check.sanitize import sanitized_trials
from kernelgauge.check.settings import CheckSettings
from kernelgauge.check.shared_keys import SharedKeys
from kernelgauge.judge.judgement import Effort
from kernelgauge.model.case import Case
from kernelgauge.model.errors import DeclarationError, UsageError
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op, OpRef, dtype_name
from kernelgauge.model.options import Known
from kernelgauge.model.status import Failure
from kernelgauge.trial.failures import failure_of
from kernelgauge.trial.ledger import label_of
from kernelgauge.trial.obligations import (
    NOT_REACHED,
    Claim,
    left_open,
    open_for_either_engine,
)
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import triage
from kernelgauge.trial.workloads.dry_runs import workload_cases
from kernelgauge.trial.workloads.ranges import require_ranges_fit

_PROBES: Final = 4  # cases in each other dtype, to learn whether those launch a kernel


@dataclass(frozen=True)
class Progress:
    share: float  # of the search, from 0 to 1
    shrinking: bool = False


class Search:
    def __init__(
        self,
        op: Op,
        dtype: torch.dtype,
        settings: CheckSettings,
        report: Callable[[Progress], None] = lambda _: None,
        watch: Callable[[Trial, bool], None] = lambda trial, can_build: None,
        ref: OpRef | None = None,
        *,
        shares: bool = False,
    ) -> None:
        """`watch` is shown each trial that could fail the op, and whether its case builds it.

        `ref` lets other processes load the op. A search that `shares` runs cases on the idle cores
        of its pool. Their trials come back with no tensors, so leave it off if `watch` needs those.
        """
        self._watch, self._ref = watch, ref
        self._op, self._dtype, self._settings, self._report = op, dtype, settings, report
        self._progress = Progress(0.0)
        self._cases = CaseRunner(op, dtype, settings, self._beat, ref, shares=shares)
        self._ledger = self._cases.ledger
        self._causes = Causes(op)
        self._reporter = Reporter(op, self._cases, self._causes, settings.bundles)
        self._shared_keys = SharedKeys(op, partial(self._cases.run, effort=Effort.SURE))
        self._without_launch: list[Case] = []  # a fallback, if any other case launches a kernel
        self._reproduced: set[Known] = set()
        self._stale: list[Failure] = []  # kept apart, since the other engine may show their faults
        self._applied: set[Known] = set()  # those that some case could have reproduced
        label = ref.label if ref else op.name
        recipes = [recipe for owner, recipe in settings.open_findings if owner == label]
        self._open_findings = OpenFindings(op, dtype, recipes)
        self.result = DtypeResult(dtype_name(dtype))
        self._coverage = SearchCoverage(self._ledger, self.result)

    def _beat(self) -> None:
        self._report(self._progress)

    def run(self) -> DtypeResult:
        result, started, platform = self.result, time.monotonic(), self._cases.platform
        if platform.device.type == "cuda":
            result.mode = "hardware"
        # The earlier failures are read before this search writes bundles of its own.
        replay_earlier = partial(self._replay_earlier, self._earlier_cases())
        phases: list[Callable[[], None]] = [
            self._require_ranges_fit,
            partial(self._test_guarantees, early=True),
            replay_earlier,
            self._explore,
            partial(self._test_guarantees, early=False),
            self._find_fallback,
            self._judge_workloads,
            self._share_keys,
            self._probe,  # after all that counts, since a probe may spoil the op's own state
            self._look_beyond,
            self._dry_run,  # which leaves tensors with no data in the op's caches
            self._find_limits,
            self._sanitize,
            self._find_stale,
            self._settle,
        ]
        past_a_finding = (replay_earlier, self._explore, self._dry_run)
        try:
            with platform.host(self._op):
                for phase in phases:
                    if not result.failures or (phase in past_a_finding and self._goes_on):
                        phase()
        except UsageError as error:
            if not result.failures:  # The error comes up again once the failures are mended.
                result.error = str(error)
        result.failures += self._stale
        result.reproduced = {rule.reason for rule in self._reproduced}
        result.cleared = self._open_findings.cleared
        result.seconds = time.monotonic() - started
        return result

    @property
    def _goes_on(self) -> bool:
        """Whether to run more cases. Beside a GPU, only the emulator goes on past a finding."""
        if not self.result.failures:
            return True
        if self._settings.is_beside_the_emulator:
            return False
        return self._settings.goes_on and not (self.result.lost_process or self._causes.is_full)

    def advise(self) -> None:
        """After `run`, add the advice on approximations to the failures. It may take searches."""

        def trials_of(op: Op) -> Iterator[Trial]:
            runner = CaseRunner(op, self._dtype, self._settings, self._beat)
            return (trial for trial, _ in runner.trials())

        with self._cases.platform.host(self._op):
            self.result.failures = with_advice(self._op, self.result.failures, trials_of)

    def _require_ranges_fit(self) -> None:
        platform, cap = self._cases.platform, self._settings.memory_cap
        require_ranges_fit(self._op, self._ref, self._dtype, platform, cap)

    def _settle(self) -> None:
        op, dtype, ledger = self._op, self._dtype, self._ledger
        claim = Claim(
            dtype,
            search=True,
            guarantees=op.guarantees,
            workloads=list(workload_cases(op, dtype, dry=False))
            if self._settings.workloads
            else [],
            dry_runs=list(workload_cases(op, dtype)),
        )
        result = self.result
        result.unchecked = [*left_open(claim, ledger), *result.unchecked_limits]
        result.is_unfinished = self._cases.budget.cut_short
        if ledger.cases and not result.is_unfinished:
            result.for_either_engine |= open_for_either_engine(claim, ledger)
        unshown = {sentence for own in result.for_either_engine.values() for sentence in own}
        result.gaps = [gap for gap in ledger.gaps if gap not in unshown]
        self._coverage.add_notes()
        is_whole = ledger.search_is_complete and self._cases.budget.drawn >= FEWEST_CASES
        if is_whole and not (ledger.gaps or self.result.known):
            require_tolerances_apply(op, ledger.evidence)

    def _earlier_cases(self) -> list[Case]:
        settings = self._settings
        found_on = settings.device if settings.is_paired else None
        bundled = earlier_failures(self._op, self._dtype, settings.bundles, found_on)
        return list({repr(case): case for case in (*bundled, *self._open_findings.cases)}.values())

    def _replay_earlier(self, earlier: list[Case]) -> None:
        """These are beside the search's own cases, which stay those of its seed."""
        for case in earlier:
            try:
                trial = self._cases.run(case, self._cases.effort)
            except DeclarationError:  # the builder has changed; the search will say if it is faulty
                continue
            self.result.replayed += 1
            self._coverage.add_launches(trial)
            if trial.unchecked:
                self._ledger.add_gap(f"an earlier failure could not be replayed: {trial.unchecked}")
            self.result.fails_again |= self._fails(trial)
            if not self._goes_on:
                return

    def _explore(self) -> None:
        for trial, can_shrink in self._cases.trials():
            if self.result.failures:
                self._causes.spend(trial, is_costly=self._cases.budget.is_costly)
            else:
                self._coverage.add_case(trial)
            self._progress = Progress(self._cases.budget.share_done)
            self._fails(trial, shrink=can_shrink)
            if trial.launched_nothing and not self._cases.expects_launch:
                self._without_launch.append(trial.sample.case)
            if trial.kernel.forward_launches and self._goes_on:
                self._expect_launches()
            if not self._goes_on or self._causes.is_spent:
                break
        self.result.failures += self._reporter.held_back()

    def _test_guarantees(self, *, early: bool) -> None:
        result = self.result
        for trial in self._cases.guarantee_trials(early=early):
            self._coverage.add_launches(trial)
            has_failed = self._fails(trial, shrink=not early)
            self._note_guarantee(trial)
            if (name := trial.sample.case.guarantee) and trial.unchecked:
                result.guarantees.pop(name, None)
            # A fault in an ordinary call would fail the other guarantees too.
            if has_failed and not (name and self._goes_on):
                return

    @property
    def _probes(self) -> bool:
        """Whether this search tries what the op has not claimed.

        Beside a GPU the emulator does that, since a try that goes wrong costs it no context.
        """
        settings = self._settings
        if settings.is_beside_the_emulator:
            return False
        is_whole = not (self._ledger.gaps or self._cases.budget.cut_short)
        return settings.leads and settings.probes and is_whole

    def _probe(self) -> None:
        """What an op does not promise is no finding, and neither is a probe that cannot run."""
        with contextlib.suppress(DeclarationError):
            for trial in self._cases.probes() if self._probes else ():
                self._note_guarantee(trial)

    def _note_guarantee(self, trial: Trial) -> None:
        name, guarantees = trial.sample.case.guarantee, self.result.guarantees
        if name and not (trial.guarantee_untested or trial.unchecked):
            guarantees[name] = guarantees.get(name, True) and not trial.findings

    def _look_beyond(self) -> None:
        for question in beyond.questions(self._op, self._cases.openers) if self._probes else ():
            with contextlib.suppress(DeclarationError):  # A `when` may not be ready for the case.
                for trial in beyond.answers(question, self._cases):
                    self._note_guarantee(trial)
                    if new := self._unless_known(trial):
                        warning = self._reporter.warning(question, trial, new[0].kind)
                        self.result.warnings.append(warning)
                    if trial.findings:
                        break

    def _unless_known(self, trial: Trial) -> tuple[Finding, ...]:
        """Those of a trial's warnings that no `kg.known` covers."""
        verdict = triage(self._op, trial)
        for rule, finding in verdict.known.items():
            if rule not in self._reproduced and self._settings.strict:
                self.result.known.append(failure_of(trial, finding, rule.reason))
            self._reproduced.add(rule)
        return verdict.new

    def _expect_launches(self) -> None:
        """The op does launch kernels, which makes a failure of an earlier case that did not."""
        self._cases.expects_launch, earlier, self._without_launch = True, self._without_launch, []
        for case in earlier:
            if self._fails(self._cases.run(case, Effort.SURE)):
                return

    def _fails(self, trial: Trial, *, shrink: bool = True, diagnose: bool = True) -> bool:
        """Record what the trial found. Whether any of it was not known."""
        result, verdict = self.result, triage(self._op, trial)
        self._watch(trial, shrink)
        self._open_findings.note(trial, verdict)
        self._shared_keys.note(trial)
        self._applied.update(rule for rule in verdict.applicable if stale.could_show(rule, trial))
        for rule, finding in verdict.known.items():
            if all(rule.reason != earlier.known for earlier in result.known):
                result.known.append(failure_of(trial, finding, rule.reason))
            self._reproduced.add(rule)
        uncalled = replace(trial.kernel, called=False)  # so that no `kg.rejects` applies
        warned = replace(trial, findings=trial.outputs.warnings, kernel=uncalled)
        for warning in self._unless_known(warned):
            if all(warning.source != earlier.finding.source for earlier in result.warnings):
                result.warnings.append(failure_of(trial, warning))
        if not verdict.new:
            return False
        result.lost_process |= trial.kernel.crashed
        # Each attempt at a crash would cost a process.
        shrink = shrink and not trial.kernel.crashed
        if result.failures:
            result.failures += self._reporter.further(trial, shrink=shrink)
        else:
            if shrink:
                result.failures = [failure_of(trial, verdict.new[0])]  # Ctrl-C must not lose it.
                self._progress = Progress(self._progress.share, shrinking=True)
            result.failures = self._reporter.first(trial, shrink=shrink, diagnose=diagnose)
        self._cases.go_on_past(self._causes.waived)
        return True

    def _judge_workloads(self) -> None:
        result, ledger = self.result, self._ledger
        if not self._settings.workloads:
            return
        for workload in self._cases.workloads():
            label = label_of(workload.case)
            if self._cases.budget.cut_short:
                ledger.workloads[label] = ["the time budget was spent"]
            elif not ledger.gaps:
                for trial in workload.trials():
                    self._coverage.add_code(trial)
                    if self._fails(trial, shrink=False, diagnose=False):
                        return
                    del trial  # Its tensors must leave the card before the next trial's turn.
            if reasons := ledger.workloads.get(label, [NOT_REACHED]):
                result.workloads_left.append((label, "; ".join(reasons)))
            else:
                result.workloads_judged += 1
                result.workloads_sliced += filter(None, [workload.sliced])

    def _share_keys(self) -> None:
        for trial in self._shared_keys.trials():
            if self._fails(trial, shrink=not trial.slice_of):
                return
            if trial.unchecked and trial.borrowed and not trial.slice_of:
                self._ledger.add_gap(f"a cached autotune config was not judged: {trial.unchecked}")
            if self._cases.budget.is_out_of_time():
                self._ledger.add_gap(
                    "the time budget cut the search for shared autotune keys short"
                )
                return

    def _sanitize(self) -> None:
        if not (self._settings.sanitize and self._ref):
            return
        if bridge.Engine.EMULATOR in self._ledger.engines:
            self._ledger.add_gap("--sanitize needs a GPU, and its kernels ran in the emulator")
            return
        for trial in sanitized_trials(self._ref, self._op, self._cases, self._settings):
            if trial.unchecked:
                self._ledger.add_gap(trial.unchecked)
            self.result.notes += trial.notes
            if self._fails(trial, shrink=False, diagnose=False):
                return

    def _dry_run(self) -> None:
        if any(failure.finding.approximates for failure in self.result.failures):
            return  # `advise` will run real cases.
        for trial in self._cases.dry_runs():
            self.result.workloads += not trial.unchecked
            if self._fails(trial, shrink=False):
                return

    def _find_limits(self) -> None:
        if self._cases.budget.cut_short:  # Whatever it has cut short leaves the op unchecked.
            return
        found = self._cases.size_limits()
        self.result.limits, self.result.unchecked_limits = found.limits, found.unchecked
        for trial in found.trials:
            if self._fails(trial, shrink=False, diagnose=False) and not self._goes_on:
                return

    def _other_dtypes(self) -> list[torch.dtype]:
        return [dtype for dtype in self._op.dtypes if dtype != self._dtype]

    def _find_fallback(self) -> None:
        """If no case of this dtype launched a kernel, only the other dtypes can tell why."""
        settings = replace(self._settings, examples=_PROBES)
        for dtype in self._other_dtypes() if self._without_launch else ():
            probes = CaseRunner(replace(self._op, cases=()), dtype, settings, self._beat).trials()
            if any(trial.kernel.forward_launches for trial, _ in probes):
                self._expect_launches()
                return

    def _find_stale(self) -> None:
        op, result, settings = self._op, self.result, self._settings
        dtypes = self._other_dtypes() + [self._dtype] * (settings.examples is not None)
        for rule in op.known:
            result.for_either_engine[topic := f"known: {rule.reason}"] = []
            # A rounding is weighed on one case, so it comes and goes with the seed.
            if rule in self._reproduced or rule.kind is Kind.ROUNDING:
                continue
            found = stale.search_for(rule, op, dtypes, settings, self._beat, self._ref)
            if found.trial and found.finding:
                self._reproduced.add(rule)
                if found.trial.sample.case.dtype == self._dtype:
                    result.known.append(failure_of(found.trial, found.finding, rule.reason))
                continue
            complete = found.complete and not (self._cases.budget.cut_short or self._ledger.gaps)
            if complete and (found.applied or rule in self._applied):
                message = f"the known fault no longer shows, so remove its kg.known: {rule.reason}"
                finding = Finding(Kind.STALE_KNOWN, message, rule.reason)
                self._stale.append(Failure(finding, result.dtype))
            else:
                result.for_either_engine[topic] = [
                    f"no case could show the known fault: {rule.reason}"
                ]
                self._ledger.add_gap(*result.for_either_engine[topic])
