"""Search one op in one dtype for a failing case."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

import torch

from kernelgauge.generate.build import build_earlier, build_sample
from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.declare import parse_dtype
from kernelgauge.model.errors import DeclarationError, Unsupported, UsageError
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op, dtype_name
from kernelgauge.model.options import holds
from kernelgauge.runner.check.results import DtypeResult, Failure
from kernelgauge.runner.check.settings import CheckSettings
from kernelgauge.runner.check.shrink import Shrinker
from kernelgauge.runner.check.tally import Tally
from kernelgauge.runner.repro.bundle import read_bundle, sample_for
from kernelgauge.runner.trial.failures import failure_of
from kernelgauge.runner.trial.run import Platform, Trial, run_trial
from kernelgauge.runner.trial.sides import differentiable
from kernelgauge.runner.trial.workloads import check_workloads

_PINNED_VARIATIONS: Final = 3  # beside the plain run of each `cases` entry
_LARGE_CASE: Final = 20_000_000  # elements that the reference touches; such a case runs once
_PROBES: Final = 4  # cases in each other dtype, to learn whether those launch a kernel
_LOUD: Final = 2.0  # shrinking keeps this margin, so that the case fails on other machines too

FALLBACK: Final = Finding(
    Kind.FALLBACK,
    "no Triton kernel was launched for this case, though it is not empty and other cases launch "
    "one. If that is meant, declare it with kg.known(reason, kind='fallback', when=...).",
)


@dataclass(frozen=True)
class Progress:
    share: float  # of the search, from 0 to 1
    shrinking: bool = False
    in_kernel: Case | None = None  # the case that the kernel has just been called on


class Search:
    def __init__(
        self,
        op: Op,
        dtype: torch.dtype,
        settings: CheckSettings,
        report: Callable[[Progress], None] = lambda _: None,
    ) -> None:
        self._op, self._dtype, self._settings, self._report = op, dtype, settings, report
        self._stage = Platform(torch.device(settings.device), settings.gpu)
        self._schedule = Schedule(op, dtype, settings.seed)
        self._progress = Progress(0.0)
        self._without_launch: list[Case] = []  # not empty, and no kernel was launched
        self._launches = False
        self._reproduced: set[int] = set()  # indices into `op.known`
        self._applied: set[int] = set()  # those whose `when` held in some case
        self.result = DtypeResult(dtype_name(dtype))
        self.tally = Tally(op, self.result, settings)

    def run(self) -> DtypeResult:
        result, started = self.result, time.monotonic()
        if self._stage.device.type == "cuda":
            result.mode = "hardware"
        try:
            with self._stage.host(self._op):
                for part in (self._explore, self._dry_run, self._other_dtypes, self.tally.conclude):
                    if not result.failures:
                        part()
        except UsageError as error:
            result.error = str(error)
        result.seconds = time.monotonic() - started
        return result

    def _trial(self, source: Case | Sample, closest: float = 0.0) -> Trial:
        case = source if isinstance(source, Case) else source.case

        def on_kernel(running: bool) -> None:
            self._report(replace(self._progress, in_kernel=case if running else None))

        try:
            device = self._stage.device
            sample = build_sample(self._op, case, device) if source is case else source
        except (Unsupported, torch.OutOfMemoryError) as error:
            return Trial(Sample(case, []), unchecked=f"the builder could not run: {error}")
        assert isinstance(sample, Sample)
        trial = run_trial(self._op, sample, self._stage, closest=closest, on_kernel=on_kernel)
        if self._launches and trial.falls_back:
            trial.findings.append(FALLBACK)
        return trial

    def _pinned(self) -> Iterator[Case | Sample]:
        op, dtype = self._op, self._dtype
        for entry in op.cases:
            if isinstance(entry, Path):
                bundle = read_bundle(entry, self._stage.device)
                own = bundle.sample.case.dtype
                if bundle.sample.steps and dtype == (own if own in op.dtypes else op.dtypes[0]):
                    yield sample_for(op, bundle, self._stage.device)
                continue
            params = dict(entry)
            if "dtype" in op.params or parse_dtype(params.pop("dtype", dtype)) == dtype:
                before = self.tally.elements
                yield Case(params, dtype, self._settings.seed % (1 << 32))
                if self.tally.elements - before < _LARGE_CASE:
                    yield from (self._schedule.vary(at, params) for at in range(_PINNED_VARIATIONS))

    def _explore(self) -> None:
        for source in self._pinned():
            if not self._examine(source, pinned=True):
                return
        for case in self._schedule:
            if self.tally.share_done() >= 1 or not self._examine(case):
                return

    def _examine(self, source: Case | Sample, *, pinned: bool = False) -> bool:
        """Whether the search goes on."""
        trial = self._trial(source, self.result.margin)
        self.tally.add(trial, pinned=pinned)
        self._progress = Progress(self.tally.share_done())
        inputs = trial.sample.steps[0] if trial.sample.steps else {}
        self._schedule.learn(trial.blocks, len(differentiable(inputs)))
        if self._fails(trial, shrink=isinstance(source, Case)):
            return False
        if trial.falls_back and not self._launches:
            self._without_launch.append(trial.sample.case)
        return not (trial.forward_launches and self._expect_launches())

    def _expect_launches(self) -> bool:
        """The op does launch kernels. Whether that makes a failure of an earlier case."""
        self._launches, earlier, self._without_launch = True, self._without_launch, []
        return any(self._fails(self._trial(case)) for case in earlier)

    def _rule_for(self, finding: Finding, case: Case) -> int | None:
        for index, rule in enumerate(self._op.known):
            if rule.covers(finding) and holds(rule.when, case.params):
                return index
        return None

    def _new_findings(self, trial: Trial) -> list[Finding]:
        case = trial.sample.case
        return [finding for finding in trial.findings if self._rule_for(finding, case) is None]

    def _fails(self, trial: Trial, *, shrink: bool = True) -> bool:
        """Record what the trial found. Whether any of it was not known."""
        op, case = self._op, trial.sample.case
        for index, rule in enumerate(op.known):
            if not holds(rule.when, case.params):
                continue
            self._applied.add(index)
            found = [one for one in trial.findings if rule.covers(one)]
            if found and index not in self._reproduced:
                self._reproduced.add(index)
                failure = failure_of(op, trial, found[0], self._stage, None, rule.reason)
                self.result.known.append(failure)
        if not (findings := self._new_findings(trial)):
            return False
        if shrink:
            self.result.failures = [failure_of(op, trial, findings[0], self._stage, None)]
            trial = self._shrink(trial, findings[0].kind)
        first_of_kind = {one.kind: one for one in reversed(self._new_findings(trial))}
        self.result.failures = [
            failure_of(op, trial, finding, self._stage, self._settings.bundles)
            for finding in sorted(first_of_kind.values(), key=trial.findings.index)
        ]
        return True

    def _shrink(self, first: Trial, kind: Kind) -> Trial:
        def loudness(trial: Trial) -> float:
            found = [one for one in self._new_findings(trial) if one.kind == kind]
            margins = (
                trial.mismatches[f].margin if f in trial.mismatches else _LOUD for f in found
            )
            return min(_LOUD, max(margins, default=0.0))

        needed, trials = loudness(first), {repr(first.sample.case): first}

        def fails(case: Case) -> bool:
            try:
                trial = self._trial(case)
            except DeclarationError:  # the search goes by the failure that it has in hand
                return False
            if loudness(trial) >= needed:
                trials[repr(case)] = trial
            return repr(case) in trials

        self._progress = Progress(self._progress.share, shrinking=True)
        trial = trials[repr(Shrinker(self._op, first.sample.case, fails).run())]
        # A cache keyed by address may have been hit by the allocator's chance. A bundle must not
        # rely on that, so it always holds a call to make first.
        if trial.sample.earlier is None and self._op.steps == 1:
            trial.sample.earlier = build_earlier(self._op, trial.sample.case, self._stage.device)
        return trial

    def _dry_run(self) -> None:
        if not self.tally.launches:  # only a Triton kernel can be run without its data
            return
        for trial in check_workloads(self._op, self._dtype, self._stage):
            self._report(self._progress)
            if trial.unchecked:
                self.result.unchecked.append(trial.unchecked)
            else:
                self.result.workloads += 1
            if self._fails(trial, shrink=False):
                return

    def _other_dtypes(self) -> None:
        """Two verdicts need the other dtypes: a fallback in all of this one; a stale `known`."""
        op = self._op
        quiet = replace(self._settings, examples=None)
        beat = Progress(self._progress.share)
        others = [Search(op, one, quiet, lambda _: self._report(beat)) for one in op.dtypes]
        others = [other for other in others if other._dtype != self._dtype]
        if self._without_launch:
            probes = (o._trial(c) for o in others for c in itertools.islice(o._schedule, _PROBES))
            if any(trial.forward_launches for trial in probes) and self._expect_launches():
                return
        for index, rule in enumerate(op.known):
            if index in self._reproduced:
                continue
            again = Search(op, self._dtype, quiet, lambda _: self._report(beat))
            wider = [*others, *([again] if self._settings.examples else [])]
            if any(other._reproduces(index) for other in wider):
                continue
            searches = [self, *wider]
            applied = any(index in search._applied for search in searches)
            if not applied or any(s.tally.cut_short or s.result.unchecked for s in searches):
                self.result.unchecked.append(f"no case could show the known fault: {rule.reason}")
                continue
            message = f"the known fault no longer shows, so remove its kg.known: {rule.reason}"
            self.result.failures.append(
                Failure(Finding(Kind.STALE_KNOWN, message), self.result.dtype)
            )

    def _reproduces(self, index: int) -> bool:
        """Search until a known fault shows. Other findings are left to this dtype's own run."""
        rule = self._op.known[index]

        def shows(trial: Trial) -> bool:
            if not holds(rule.when, trial.sample.case.params):
                return False
            self._applied.add(index)
            falls_back = trial.falls_back and rule.kind is Kind.FALLBACK
            return falls_back or any(rule.covers(one) for one in trial.findings)

        for source in itertools.chain(self._pinned(), self._schedule):
            trial = self._trial(source, 1.0)
            self.tally.add(trial)
            if shows(trial):
                return True
            if self.tally.share_done() >= 1:
                break
        dry = check_workloads(self._op, self._dtype, self._stage) if self.tally.launches else ()
        return any(map(shows, dry))
