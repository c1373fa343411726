"""Turn a search's failing trial into what a person is shown: shrunk, diagnosed and bundled."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Final

from kernelgauge.check.beyond import Question
from kernelgauge.check.cases import CaseRunner
from kernelgauge.check.causes import Causes, Sighting
from kernelgauge.check.earlier import recipe_of
from kernelgauge.check.shrink import Shrinker
from kernelgauge.generate.build import build_earlier
from kernelgauge.judge.judgement import Effort
from kernelgauge.model.case import Case
from kernelgauge.model.errors import DeclarationError, NoMemory
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op
from kernelgauge.model.status import Failure
from kernelgauge.repro.bundle import write_bundle
from kernelgauge.trial.failures import failure_of
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import silent_findings, triage
from kernelgauge.workers import isolation

_OTHER_CONFIGS: Final = 3  # that a failure is tried with, to learn whose config it needs
# Shrinking keeps this many times the allowance, so that the case fails on other machines too.
_CLEAR_MARGIN: Final = 2.0

Shown = Callable[[Trial], Sequence[Finding]]  # those of a trial's findings that are meant


class Reporter:
    def __init__(self, op: Op, cases: CaseRunner, causes: Causes, bundles: Path) -> None:
        self._op, self._cases, self._causes, self._bundles = op, cases, causes, bundles

    def first(self, trial: Trial, *, shrink: bool, diagnose: bool) -> list[Failure]:
        """One failure for each cause in the search's first failing trial."""
        kind = triage(self._op, trial).new[0].kind

        def shown(other: Trial) -> list[Finding]:
            return [each for each in triage(self._op, other).new if each.kind is kind]

        if shrink:
            trial = self._shrunk(trial, shown)
        elif diagnose:
            trial = self._diagnosed(trial) or trial
        findings = triage(self._op, trial).new
        distinct = [each for each in findings if self._causes.add(Sighting(trial, each))]
        return [self._bundled(trial, each) for each in distinct]

    def further(self, trial: Trial, *, shrink: bool) -> Iterator[Failure]:
        """One failure for each new cause in a later trial."""
        for sighting in self._causes.sure_in(trial):
            if not self._causes.is_new(sighting) or self._causes.is_full:
                continue
            if shrink:
                sighting = self._shrunk_with_its_cause(sighting, self._causes.sure_in)
            self._causes.add(sighting)
            yield self._bundled(sighting.trial, sighting.finding)

    def held_back(self) -> list[Failure]:
        """The failure that may follow from a reported fault, if it counts in the end."""
        if (held := self._causes.held_back()) is None:
            return []
        sighting, fault = held
        if not self._causes.is_new(sighting) or self._causes.is_full:
            return []
        if not sighting.trial.kernel.crashed:
            sighting = self._shrunk_with_its_cause(sighting, self._causes.new_in)
        failure = self._bundled(sighting.trial, sighting.finding)
        place = f" at {fault.source}" if fault.source else ""
        doubt = f"the {fault.kind}{place} too, from which this may follow"
        return [replace(failure, circumstances=(*failure.circumstances, doubt))]

    def warning(self, question: Question, first: Trial, kind: Kind) -> Failure:
        def shown(trial: Trial) -> list[Finding]:
            found = triage(self._op, replace(trial, findings=silent_findings(trial))).new
            return [finding for finding in found if finding.kind is kind]

        trial = self._shrunk(first, shown, Effort.SURE, in_brief=True)
        finding = shown(trial)[0]
        warning = self._bundled(trial, finding, is_warning=True)
        return replace(warning, finding=question.explaining(finding, trial.sample.case))

    def _shrunk_with_its_cause(
        self, first: Sighting, sightings_in: Callable[[Trial], list[Sighting]]
    ) -> Sighting:
        def shown(trial: Trial) -> list[Finding]:
            return [each.finding for each in sightings_in(trial) if each.has_the_cause_of(first)]

        trial = self._shrunk(first.trial, shown, Effort.DIAGNOSED, in_brief=True)
        return Sighting(trial, shown(trial)[0])

    def _diagnosed(self, trial: Trial) -> Trial | None:
        """Wrong values judged once more, with all care. None if they pass then."""
        if trial.repeats.varies or not (
            trial.outputs.mismatches or trial.sample.case.guarantee is Guarantee.FINITE_RESULTS
        ):
            return trial
        again = self._cases.run(trial.sample, Effort.DIAGNOSED)
        return again if triage(self._op, again).new else None

    def _bundled(self, trial: Trial, finding: Finding, *, is_warning: bool = False) -> Failure:
        """A bundle that cannot be written loses nothing else. No later search replays a warning."""
        failure, platform = failure_of(trial, finding), self._cases.platform
        if not (finding.needs_sanitizer or is_warning):
            failure = replace(failure, recipe=recipe_of(self._op, trial))
        prefix = "warning-" if is_warning else ""
        try:
            path = write_bundle(self._op, trial, finding, platform, self._bundles, prefix)
        except OSError as error:
            said = (*failure.circumstances, f"no bundle was written: {error}")
            return replace(failure, circumstances=said)
        return replace(failure, bundle=str(path.absolute()))

    def _shrunk(
        self, first: Trial, shown: Shown, effort: Effort = Effort.HASTY, *, in_brief: bool = False
    ) -> Trial:
        """The smallest trial that still has such findings. Each try is judged with `effort`."""

        def margin(trial: Trial) -> float:
            seen = (trial.outputs.mismatches.get(finding) for finding in shown(trial))
            margins = (each.margin if each else _CLEAR_MARGIN for each in seen)
            return min(_CLEAR_MARGIN, max(margins, default=0.0))

        needed, trials = margin(first), {repr(first.sample.case): first}

        def fails(case: Case) -> bool:
            if isolation.losses_to_avoid() and not isolation.pending():
                return False
            try:
                trial = self._cases.run(case, effort)
            except DeclarationError:  # the search goes by the failure that it has in hand
                return False
            if margin(trial) >= needed:
                trials[repr(case)] = trial
            return repr(case) in trials

        smallest = trials[repr(Shrinker(self._op, first.sample.case, fails, in_brief).run())]
        diagnosed = (self._diagnosed(each) for each in (smallest, first))
        trial = next((each for each in diagnosed if each and shown(each)), first)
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
            with contextlib.suppress(NoMemory):
                trial.sample.earlier = build_earlier(self._op, trial.sample.case, device)
        return trial
