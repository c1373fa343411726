"""Collect the failures, known faults and warnings of one search."""

from collections.abc import Callable
from dataclasses import replace

from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.failures.causes import Causes
from kernelgauge.check.failures.reporting import Reporter
from kernelgauge.model.findings import Finding
from kernelgauge.model.options import Known
from kernelgauge.model.status import Failure
from kernelgauge.trial.failures import failure_of
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import Triage, triage


class FindingLog:
    """Every phase passes its trials to `record`."""

    def __init__(
        self,
        runner: CaseRunner,
        on_trial: Callable[[Trial, Triage, bool], None],
        on_shrink: Callable[[], None],
    ) -> None:
        """`on_trial` gets each trial, its triage, and whether its case may be built again.

        `on_shrink` is called before the first failure is shrunk, which can take a while.
        """
        self._runner, self._on_trial, self._on_shrink = runner, on_trial, on_shrink
        self.causes = Causes(runner.op)
        self.reporter = Reporter(runner, self.causes)
        self.failures: list[Failure] = []
        self.known: list[Failure] = []
        self.warnings: list[Failure] = []
        self.reproduced: set[Known] = set()  # the `kg.known` rules whose fault has shown
        self.lost_process = False  # A failure was a crash or a timeout.

    @property
    def may_continue(self) -> bool:
        """Whether to run more cases. Beside a GPU, only the emulator continues past a failure."""
        if not self.failures:
            return True
        settings = self._runner.settings
        if settings.is_beside_the_emulator:
            return False
        return settings.goes_on and not (self.lost_process or self.causes.is_full)

    def record(self, trial: Trial, *, shrink: bool = True, diagnose: bool = True) -> bool:
        """Record what the trial found. Return True if no `kg.known` covers some finding."""
        verdict = triage(self._runner.op, trial)
        self._on_trial(trial, verdict, shrink)
        for rule, finding in verdict.known.items():
            if all(rule.reason != earlier.known for earlier in self.known):
                self.known.append(failure_of(trial, finding, rule.reason))
            self.reproduced.add(rule)
        self._record_warnings(trial)
        if not verdict.new:
            return False
        self.lost_process |= trial.kernel.crashed
        # A crash is not shrunk, since each attempt would cost a process.
        shrink = shrink and not trial.kernel.crashed
        if self.failures:
            self.failures += self.reporter.further(trial, shrink=shrink)
        else:
            if shrink:
                # Keep the failure as it is for now, so that Ctrl-C while shrinking cannot lose it.
                self.failures = [failure_of(trial, verdict.new[0])]
                self._on_shrink()
            self.failures = self.reporter.first(trial, shrink=shrink, diagnose=diagnose)
        self._runner.continue_past(self.causes.waived)
        return True

    def _record_warnings(self, trial: Trial) -> None:
        uncalled = replace(trial.kernel, called=False)  # so that no `kg.rejects` applies
        warned = replace(trial, findings=trial.outputs.warnings, kernel=uncalled)
        for warning in self.new_warnings(warned):
            if all(warning.source != earlier.finding.source for earlier in self.warnings):
                self.warnings.append(failure_of(trial, warning))

    def new_warnings(self, trial: Trial) -> tuple[Finding, ...]:
        """Treat the trial's findings as warnings, and return those that no `kg.known` covers."""
        verdict = triage(self._runner.op, trial)
        for rule, finding in verdict.known.items():
            if rule not in self.reproduced and self._runner.settings.strict:
                self.known.append(failure_of(trial, finding, rule.reason))
            self.reproduced.add(rule)
        return verdict.new
