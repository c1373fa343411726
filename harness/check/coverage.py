"""Sum up what a search's trials covered, for its result."""

from kernelgauge import bridge
from kernelgauge.check.branches import by_constants
from kernelgauge.check.results import DtypeResult, OutputCoverage
from kernelgauge.judge.evidence import Evidence
from kernelgauge.judge.planted import Plant
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op
from kernelgauge.model.tree import names_output
from kernelgauge.trial.ledger import Ledger
from kernelgauge.trial.obligations import listed
from kernelgauge.trial.records import Trial


def _rounded_up(sharpness: float | None) -> float | None:
    """To one digit, with a factor of two for the further runs that a failure would be given."""
    return float(f"{2 * sharpness:.0e}") if sharpness else sharpness


def require_tolerances_apply(op: Op, evidence: Evidence) -> None:
    """For the evidence of a whole search, which has met every output."""
    for key in filter(None, op.tolerance):
        if evidence.names and not any(names_output(key, name) for name in evidence.names):
            names = ", ".join(sorted(evidence.names))
            raise DeclarationError(f"`tolerance` names {key}, but the results are {names}")


class SearchCoverage:
    """Fills in a `DtypeResult`, all but its findings and its open obligations."""

    def __init__(self, ledger: Ledger, result: DtypeResult) -> None:
        self._ledger, self._result = ledger, result
        self._excused = 0  # a number of cases
        self._specializations: set[object] = set()  # those whose branches have been noted

    def add_launches(self, trial: Trial) -> None:
        result = self._result
        for launch in trial.kernel.launches:
            if launch.engine is bridge.Engine.EMULATOR and result.mode == "native":
                result.mode = launch.engine.value

    def add_code(self, trial: Trial) -> None:
        result = self._result
        self.add_launches(trial)
        for launch in trial.kernel.launches:
            result.lines |= launch.lines
            result.call_lines |= launch.call_lines
            result.lines_reached |= launch.lines_reached
            self._add_branches(launch)
            result.configs.update(f"{launch.kernel}: {config}" for config in launch.configs)
            if not (launch.trial or trial.unchecked):
                result.configs_reached.add(f"{launch.kernel}: {launch.config}")
        if trial.repeats.varies:
            result.guarantees[Guarantee.DETERMINISTIC] = False
        result.notes += [note for note in trial.notes if note not in result.notes]

    def _add_branches(self, launch: bridge.Launch) -> None:
        key = launch.kernel, launch.lines, repr(launch.constants)
        if launch.lines and key not in self._specializations:
            self._specializations.add(key)
            branches = self._result.branches
            for branch, is_selected in by_constants(launch.kernel, launch.lines, launch.constants):
                branches[branch] = branches.get(branch, False) or is_selected

    def add_case(self, trial: Trial) -> None:
        """Call this once the ledger has the trial."""
        result, evidence = self._result, self._ledger.evidence
        self.add_code(trial)
        if trial.unchecked:
            return
        result.cases, result.margin = self._ledger.cases, evidence.margin
        for name in trial.outputs.evidence.compared:
            output = result.outputs.setdefault(name, OutputCoverage())
            output.cases += 1
            output.judged += name in trial.outputs.evidence.judged
            output.exact += name in trial.outputs.evidence.exact
            output.sharpness = _rounded_up(evidence.sharpness.get(name))
        self._excused += trial.outputs.evidence.excused

    def add_notes(self) -> None:
        """For a search that ended with no failure."""
        result, ledger, evidence = self._result, self._ledger, self._ledger.evidence
        if self._excused:
            result.notes.append(
                f"in {result.dtype}, {self._excused} of the cases had elements whose precision "
                "could not be judged: the reference itself overflows there, or rounding leaves no "
                "sure digit"
            )
        if ledger.stopped:
            result.notes.append(
                f"in {result.dtype}, a known fault left no values to compare in {ledger.stopped} "
                f"of {result.cases} cases"
            )
        nonzero = {name for name, plant in evidence.caught if plant is Plant.ZEROS}
        if not result.unchecked and (zero := sorted(evidence.owed - nonzero)):
            result.notes.append(f"the right value was zero in every case for {listed(zero)}")
