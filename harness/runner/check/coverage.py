"""Sum up what a search's trials covered, and say what they have not shown."""

from typing import Final

from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op
from kernelgauge.runner.check.budget import FEWEST_CASES, Budget
from kernelgauge.runner.check.results import DtypeResult, OutputCoverage
from kernelgauge.runner.trial.evidence import PROPERTIES, Evidence
from kernelgauge.runner.trial.expectation import names_result
from kernelgauge.runner.trial.records import Trial
from kernelgauge.runner.trial.triage import Triage

_MOST_REASONS: Final = 3
_MOST_NAMES: Final = 6


def _rounded_up(sharpness: float | None) -> float | None:
    """To one digit, with a factor of two for the further runs that a failure would be given."""
    return float(f"{2 * sharpness:.0e}") if sharpness else sharpness


class SearchCoverage:
    """Fills in a `DtypeResult`, all but its findings."""

    def __init__(self, op: Op, result: DtypeResult) -> None:
        self._op, self._result = op, result
        self._evidence = Evidence()
        self._excused = self._rejected = self._stopped = 0  # numbers of cases

    def add_mode(self, trial: Trial) -> None:
        if trial.launches and self._result.mode == "native":
            self._result.mode = "emulated"

    def add(self, trial: Trial, verdict: Triage) -> None:
        result = self._result
        self.add_mode(trial)
        for launch in trial.launches:
            result.lines |= launch.lines
            result.lines_reached |= launch.lines_reached
            result.configs.update(f"{launch.kernel}: {config}" for config in launch.configs)
        if trial.varies:
            result.guarantees[Guarantee.DETERMINISTIC] = False
        result.notes += [note for note in trial.notes if note not in result.notes]
        if trial.unchecked:
            if trial.unchecked not in result.unchecked and len(result.unchecked) < _MOST_REASONS:
                result.unchecked.append(trial.unchecked)
            return
        self._evidence |= trial.evidence
        result.cases += 1
        result.margin = self._evidence.margin
        result.configs_reached.update(
            f"{launch.kernel}: {launch.config}" for launch in trial.launches if not launch.trial
        )
        for name in trial.evidence.compared - {PROPERTIES}:
            output = result.outputs.setdefault(name, OutputCoverage())
            output.cases += 1
            output.judged += name in trial.evidence.judged
            output.exact += name in trial.evidence.exact
            output.sharpness = _rounded_up(self._evidence.sharpness.get(name))
        self._excused += trial.evidence.excused
        self._rejected += verdict.rejected
        self._stopped += bool(verdict.known and not (trial.evidence.compared or trial.empty))

    def conclude(self, budget: Budget) -> None:
        """For a search that ended with no failure."""
        op, result, evidence = self._op, self._result, self._evidence
        if budget.cut_short:
            result.notes.append("the time budget ended the search early")
        if self._excused:
            result.notes.append(
                f"in {result.dtype}, {self._excused} of the cases had elements whose precision "
                "could not be judged: the reference itself overflows there, or rounding leaves no "
                "sure digit"
            )
        if self._stopped:
            result.notes.append(
                f"in {result.dtype}, a known fault left no values to compare in {self._stopped} of "
                f"{result.cases} cases"
            )
        if result.unchecked or result.known:
            return
        if evidence.names and not budget.cut_short and budget.drawn >= FEWEST_CASES:
            for key in filter(None, op.tolerance):
                if not any(names_result(key, name) for name in evidence.names):
                    names = ", ".join(sorted(evidence.names))
                    raise DeclarationError(f"`tolerance` names {key}, but the results are {names}")
        if self._rejected == result.cases:
            result.unchecked.append("every case was one that the kernel must reject")
        elif gap := evidence.gap(op, result.dtype):
            result.unchecked.append(gap)
        elif vacuous := sorted(evidence.compared - evidence.rejects_zeros - {PROPERTIES}):
            names = ", ".join(vacuous[:_MOST_NAMES]) + ", ..." * (len(vacuous) > _MOST_NAMES)
            result.notes.append(f"zeros or no change would have passed for {names}")
