"""What a report needs to know about the command that asked for it."""

from dataclasses import dataclass

from kernelgauge.exit_codes import ExitCode
from kernelgauge.reports.store.schema import Run
from kernelgauge.reports.verdicts.outcome import Outcome


@dataclass(frozen=True, kw_only=True)
class Invocation:
    inputs: tuple[str, ...] = ()  # the history's folder, or the two run files, as the user typed
    options: tuple[str, ...] = ()  # those that change a verdict, such as --threshold
    recorded: Run | None = None  # the run that `kernelgauge run` has just added to the history
    recorded_code: ExitCode = ExitCode.OK  # the worse exit code of that run's check and bench

    def exit_code(self, outcome: Outcome) -> ExitCode:
        return ExitCode.worst([outcome.exit_code, self.recorded_code])

    def is_worse_than(self, outcome: Outcome) -> bool:
        """Whether the recorded run went wrong in a way that the history's verdict does not show."""
        return self.exit_code(outcome) is not outcome.exit_code


UNKNOWN_INVOCATION = Invocation()
