"""Turn a search's failing trial into what a person is shown: shrunk, diagnosed and bundled."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Final

from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.failures.causes import Causes, Sighting
from kernelgauge.check.failures.earlier import recipe_of
from kernelgauge.check.failures.shrink import Shrinker
from kernelgauge.generate.build import build_earlier
from kernelgauge.judge.judgement import Effort
from kernelgauge.model.case import Case
from kernelgauge.model.errors import DeclarationError, NoMemory
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.status import Failure
from kernelgauge.repro.bundle import write_bundle
from kernelgauge.trial.failures import failure_of
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import silent_findings, triage
from kernelgauge.workers import isolation

_OTHER_CONFIGS: Final = 3  # that a failure is tried with, to learn whose config it needs
# Shrinking keeps this many times the allowance, so that the case fails on other machines too.
_CLEAR_MARGIN: Final = 2.0

# Picks out the findings of a trial that are like the one being shrunk.
_Matching = Callable[[Trial], Sequence[Finding]]


class Reporter:
    def __init__(self, runner: CaseRunner, causes: Causes) -> None:
        self._runner, self._causes = runner, causes
        self._op, self._bundles = runner.op, runner.settings.bundles

    def first(self, trial: Trial, *, shrink: bool, diagnose: bool) -> list[Failure]:
        """One failure for each cause in the search's first failing trial."""
        kind = triage(self._op, trial).new[0].kind

        def matching(other: Trial) -> list[Finding]:
            return [each for each in triage(self._op, other).new if each.kind is kind]

        if shrink:
            trial = self._shrunk(trial, matching)
        elif diagnose:
            trial = self._diagnosed(trial) or trial
        findings = triage(self._op, trial).new
        distinct = [each for each in findings if self._causes.add(Sighting(trial, each))]
        return [self._bundled(trial, each) for each in distinct]

    def further(self, trial: Trial, *, shrink: bool) -> Iterator[Failure]:
        """One failure for each new cause in a later trial."""
        for sighting in self._causes.independent_in(trial):
            if not self._causes.is_new(sighting) or self._causes.is_full:
                continue
            if shrink:
                sighting = self._shrunk_with_its_cause(sighting, self._causes.independent_in)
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

    def warning(self, first: Trial, kind: Kind) -> tuple[Failure, Case]:
        """A warning of that kind, with the smallest case that still shows it."""

        def matching(trial: Trial) -> list[Finding]:
            found = triage(self._op, replace(trial, findings=silent_findings(trial))).new
            return [finding for finding in found if finding.kind is kind]

        trial = self._shrunk(first, matching, Effort.SURE, briefly=True)
        return self._bundled(trial, matching(trial)[0], is_warning=True), trial.sample.case

    def _shrunk_with_its_cause(
        self, first: Sighting, sightings_in: Callable[[Trial], list[Sighting]]
    ) -> Sighting:
        def matching(trial: Trial) -> list[Finding]:
            return [each.finding for each in sightings_in(trial) if each.has_the_cause_of(first)]

        trial = self._shrunk(first.trial, matching, Effort.DIAGNOSED, briefly=True)
        return Sighting(trial, matching(trial)[0])

    def _diagnosed(self, trial: Trial) -> Trial | None:
        """Judge wrong values once more, with a diagnosis. Return None if they pass this time."""
        if trial.repeats.varies or not (
            trial.outputs.mismatches or trial.sample.case.guarantee is Guarantee.FINITE_RESULTS
        ):
            return trial
        again = self._runner.run(trial.sample, Effort.DIAGNOSED)
        return again if triage(self._op, again).new else None

    def _bundled(self, trial: Trial, finding: Finding, *, is_warning: bool = False) -> Failure:
        """Write the failure's bundle, or say why not. No later search replays a warning's."""
        failure, platform = failure_of(trial, finding), self._runner.platform
        if not (finding.needs_sanitizer or is_warning):
            failure = replace(failure, recipe=recipe_of(self._op, trial))
        prefix = "warning-" if is_warning else ""
        try:
            path = write_bundle(self._op, trial, finding, platform, self._bundles, prefix)
        except OSError as error:
            circumstances = (*failure.circumstances, f"no bundle was written: {error}")
            return replace(failure, circumstances=circumstances)
        return replace(failure, bundle=str(path.absolute()))

    def _shrunk(
        self,
        first: Trial,
        matching: _Matching,
        effort: Effort = Effort.HASTY,
        *,
        briefly: bool = False,
    ) -> Trial:
        """The smallest trial that still has such findings. Each try is judged with `effort`."""

        def margin(trial: Trial) -> float:
            seen = (trial.outputs.mismatches.get(finding) for finding in matching(trial))
            margins = (each.margin if each else _CLEAR_MARGIN for each in seen)
            return min(_CLEAR_MARGIN, max(margins, default=0.0))

        needed, trials = margin(first), {repr(first.sample.case): first}

        def fails(case: Case) -> bool:
            if isolation.losses_to_avoid() and not isolation.pending():
                return False
            try:
                trial = self._runner.run(case, effort)
            except DeclarationError:  # Keep the failure that is in hand.
                return False
            if margin(trial) >= needed:
                trials[repr(case)] = trial
            return repr(case) in trials

        smallest = trials[repr(Shrinker(self._op, first.sample.case, fails, briefly).run())]
        diagnosed = (self._diagnosed(each) for each in (smallest, first))
        trial = next((each for each in diagnosed if each and matching(each)), first)
        # A kernel's config is irrelevant if the case fails with every other config that is tried.
        picks = range(1, _OTHER_CONFIGS + 1) if trial.configs else ()
        others = [replace(trial.sample.case, config=trial.sample.case.config + at) for at in picks]
        if others and all(map(fails, others)):
            changed = (
                trials[repr(case)].configs.items() - trial.configs.items() for case in others
            )
            trial = replace(trial, any_config=frozenset().union(*map(dict, changed)))
        # A cache keyed by address may have been hit by the allocator's chance. A bundle must not
        # rely on that, so it always holds a call to make first.
        if trial.sample.earlier is None and self._op.steps == 1 and not trial.sample.case.guarantee:
            device = self._runner.platform.device
            with contextlib.suppress(NoMemory):
                trial.sample.earlier = build_earlier(self._op, trial.sample.case, device)
        return trial
