"""Search one op in one dtype for a failing case."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

import torch

from kernelgauge import bridge
from kernelgauge.generate.build import build_earlier
from kernelgauge.model.case import Case
from kernelgauge.model.errors import DeclarationError, UsageError
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op, OpRef, dtype_name
from kernelgauge.model.options import Known
from kernelgauge.model.status import Failure
from kernelgauge.runner.check import stale
from kernelgauge.runner.check.approximation import with_advice
from kernelgauge.runner.check.budget import FEWEST_CASES
from kernelgauge.runner.check.cases import CaseRunner
from kernelgauge.runner.check.coverage import SearchCoverage, require_tolerances_apply
from kernelgauge.runner.check.earlier import OpenFindings, earlier_failures, recipe_of
from kernelgauge.runner.check.results import DtypeResult
from kernelgauge.runner.check.sanitize import sanitized_trials
from kernelgauge.runner.check.settings import CheckSettings
from kernelgauge.runner.check.shrink import Shrinker
from kernelgauge.runner.process import isolation
from kernelgauge.runner.repro.bundle import write_bundle
from kernelgauge.runner.trial.failures import failure_of
from kernelgauge.runner.trial.judgement import Effort
from kernelgauge.runner.trial.ledger import label_of
from kernelgauge.runner.trial.obligations import (
    NOT_REACHED,
    Claim,
    left_open,
    open_for_either_engine,
)
from kernelgauge.runner.trial.ranges import require_ranges_fit
from kernelgauge.runner.trial.records import Trial
from kernelgauge.runner.trial.triage import triage
from kernelgauge.runner.trial.workloads import workload_cases

_PROBES: Final = 4  # cases in each other dtype, to learn whether those launch a kernel
_OTHER_CONFIGS: Final = 3  # that a failure is tried with, to learn whose config it needs
# Shrinking keeps this many times the allowance, so that the case fails on other machines too.
_CLEAR_MARGIN: Final = 2.0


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
        try:
            with platform.host(self._op):
                for part in (
                    self._require_ranges_fit,
                    partial(self._test_guarantees, early=True),
                    self._replay_earlier,
                    self._explore,
                    partial(self._test_guarantees, early=False),
                    self._probe,  # before a dry run leaves a tensor with no data in some cache
                    self._find_fallback,
                    self._judge_workloads,
                    self._dry_run,
                    self._sanitize,
                    self._find_stale,
                    self._settle,
                ):
                    if not result.failures:
                        part()
        except UsageError as error:
            result.error = str(error)
        result.failures += self._stale
        result.reproduced = {rule.reason for rule in self._reproduced}
        result.cleared = self._open_findings.cleared
        result.seconds = time.monotonic() - started
        return result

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
        result.unchecked = left_open(claim, ledger)
        result.is_unfinished = self._cases.budget.cut_short
        if ledger.cases and not result.is_unfinished:
            result.for_either_engine |= open_for_either_engine(claim, ledger)
        unshown = {sentence for own in result.for_either_engine.values() for sentence in own}
        result.gaps = [gap for gap in ledger.gaps if gap not in unshown]
        self._coverage.add_notes()
        is_whole = ledger.search_is_complete and self._cases.budget.drawn >= FEWEST_CASES
        if is_whole and not (ledger.gaps or self.result.known):
            require_tolerances_apply(op, ledger.evidence)

    def _replay_earlier(self) -> None:
        """These are beside the search's own cases, which stay those of its seed."""
        settings = self._settings
        found_on = settings.device if settings.is_paired else None
        bundled = earlier_failures(self._op, self._dtype, settings.bundles, found_on)
        for case in {repr(case): case for case in (*bundled, *self._open_findings.cases)}.values():
            try:
                trial = self._cases.run(case, Effort.SURE)
            except DeclarationError:  # the builder has changed; the search will say if it is faulty
                continue
            self.result.replayed += 1
            self._coverage.add_launches(trial)
            if trial.unchecked:
                self._ledger.add_gap(f"an earlier failure could not be replayed: {trial.unchecked}")
            if self._fails(trial):
                self.result.fails_again = True
                return

    def _explore(self) -> None:
        for trial, can_shrink in self._cases.trials():
            self._coverage.add_case(trial)
            self._progress = Progress(self._cases.budget.share_done)
            if self._fails(trial, shrink=can_shrink):
                return
            if trial.launched_nothing and not self._cases.expects_launch:
                self._without_launch.append(trial.sample.case)
            if trial.forward_launches and self._expect_launches():
                return

    def _test_guarantees(self, *, early: bool) -> None:
        result = self.result
        for trial in self._cases.guarantee_trials(early=early):
            self._coverage.add_launches(trial)
            if self._fails(trial, shrink=not early):
                result.guarantees |= {
                    one.finding.subject: False
                    for one in result.failures
                    if one.finding.kind is Kind.GUARANTEE
                }
                return
            if (name := trial.sample.case.guarantee) and not (trial.moot or trial.unchecked):
                result.guarantees[name] = result.guarantees.get(name, True) and not trial.findings

    def _probe(self) -> None:
        """What an op does not promise is no finding, and neither is a probe that cannot run.

        Beside a GPU the emulator makes the probes, since one that goes wrong costs it no context.
        """
        if self._settings.is_paired and self._cases.platform.is_hardware:
            return
        if (
            not (self._settings.leads and self._settings.probes)
            or self._ledger.gaps
            or self._cases.budget.cut_short
        ):
            return
        with contextlib.suppress(DeclarationError):
            for trial in self._cases.probes():
                name = trial.sample.case.guarantee
                if name and not (trial.moot or trial.unchecked):
                    held = self.result.guarantees.get(name, True)
                    self.result.guarantees[name] = held and not trial.findings

    def _expect_launches(self) -> bool:
        """The op does launch kernels. Whether that makes a failure of an earlier case."""
        self._cases.expects_launch, earlier, self._without_launch = True, self._without_launch, []
        return any(self._fails(self._cases.run(case, Effort.SURE)) for case in earlier)

    def _fails(self, trial: Trial, *, shrink: bool = True, diagnose: bool = True) -> bool:
        """Record what the trial found. Whether any of it was not known."""
        verdict = triage(self._op, trial)
        self._watch(trial, shrink)
        self._open_findings.note(trial, verdict)
        self._applied.update(rule for rule in verdict.applicable if stale.could_show(rule, trial))
        for rule, finding in verdict.known.items():
            if rule not in self._reproduced:
                self._reproduced.add(rule)
                self.result.known.append(failure_of(trial, finding, rule.reason))
        if not verdict.new:
            return False
        self.result.lost_process = trial.fatal
        if shrink and not trial.fatal:  # each attempt at a crash would cost a process
            self.result.failures = [failure_of(trial, verdict.new[0])]  # in case of Ctrl-C
            trial = self._shrink(trial, verdict.new[0].kind)
        elif diagnose:
            trial = self._diagnosed(trial) or trial
        first_of_kind: dict[Kind, Finding] = {}
        for finding in triage(self._op, trial).new:
            first_of_kind.setdefault(finding.kind, finding)
        self.result.failures = [self._bundled(trial, one) for one in first_of_kind.values()]
        return True

    def _diagnosed(self, trial: Trial) -> Trial | None:
        """Wrong values judged once more, with all care. None if they pass then."""
        if trial.varies or not (
            trial.mismatches or trial.sample.case.guarantee is Guarantee.FINITE_RESULTS
        ):
            return trial
        again = self._cases.run(trial.sample, Effort.DIAGNOSED)
        return again if triage(self._op, again).new else None

    def _bundled(self, trial: Trial, finding: Finding) -> Failure:
        """A bundle that cannot be written loses nothing else."""
        failure, folder = failure_of(trial, finding), self._settings.bundles
        if not finding.needs_sanitizer:
            failure = replace(failure, recipe=recipe_of(self._op, trial))
        try:
            path = write_bundle(self._op, trial, finding, self._cases.platform, folder)
        except OSError as error:
            said = (*failure.circumstances, f"no bundle was written: {error}")
            return replace(failure, circumstances=said)
        return replace(failure, bundle=str(path.absolute()))

    def _shrink(self, first: Trial, kind: Kind) -> Trial:
        def margin(trial: Trial) -> float:
            found = [one for one in triage(self._op, trial).new if one.kind == kind]
            seen = (trial.mismatches.get(finding) for finding in found)
            margins = (one.margin if one else _CLEAR_MARGIN for one in seen)
            return min(_CLEAR_MARGIN, max(margins, default=0.0))

        needed, trials = margin(first), {repr(first.sample.case): first}

        def fails(case: Case) -> bool:
            if isolation.losses_to_avoid() and not isolation.pending():
                return False
            try:
                trial = self._cases.run(case, Effort.HASTY)
            except DeclarationError:  # the search goes by the failure that it has in hand
                return False
            if margin(trial) >= needed:
                trials[repr(case)] = trial
            return repr(case) in trials

        self._progress = Progress(self._progress.share, shrinking=True)
        smallest = trials[repr(Shrinker(self._op, first.sample.case, fails).run())]
        trial = self._diagnosed(smallest) or self._diagnosed(first) or first
        # A kernel's config is no part of the failure if that shows with every other one tried.
        picks = range(1, _OTHER_CONFIGS + 1) if trial.configs else ()
        others = [replace(trial.sample.case, config=trial.sample.case.config + at) for at in picks]
        if others and all(map(fails, others)):
            changed = (trials[repr(one)].configs.items() - trial.configs.items() for one in others)
            trial = replace(trial, any_config=frozenset().union(*map(dict, changed)))
        # A cache keyed by address may have been hit by the allocator's chance. A bundle must not
        # rely on that, so it always holds a call to make first.
        if trial.sample.earlier is None and self._op.steps == 1 and not trial.sample.case.guarantee:
            device = self._cases.platform.device
            trial.sample.earlier = build_earlier(self._op, trial.sample.case, device)
        return trial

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
            if reasons := ledger.workloads.get(label, [NOT_REACHED]):
                result.workloads_left.append((label, "; ".join(reasons)))
            else:
                result.workloads_judged += 1
                result.workloads_sliced += filter(None, [workload.sliced])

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
        for trial in self._cases.dry_runs():
            self.result.workloads += not trial.unchecked
            if self._fails(trial, shrink=False):
                return

    def _other_dtypes(self) -> list[torch.dtype]:
        return [dtype for dtype in self._op.dtypes if dtype != self._dtype]

    def _find_fallback(self) -> None:
        """If no case of this dtype launched a kernel, only the other dtypes can tell why."""
        settings = replace(self._settings, examples=_PROBES)
        for dtype in self._other_dtypes() if self._without_launch else ():
            probes = CaseRunner(replace(self._op, cases=()), dtype, settings, self._beat).trials()
            if any(trial.forward_launches for trial, _ in probes):
                self._expect_launches()
                return

    def _find_stale(self) -> None:
        op, result, settings = self._op, self.result, self._settings
        dtypes = self._other_dtypes() + [self._dtype] * (settings.examples is not None)
        for rule in op.known:
            result.for_either_engine[topic := f"known: {rule.reason}"] = []
            if rule in self._reproduced:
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
