"""Count what a search's trials covered: outputs, lines, branches, configs and guarantees."""

from dataclasses import replace

from kernelgauge import bridge
from kernelgauge.check.branches import ConstexprBranch, by_constants
from kernelgauge.check.summaries import CaseSummary, CodeCoverage, ConfigCoverage, OutputCoverage
from kernelgauge.judge.planted import Plant
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.trial.ledger import Ledger
from kernelgauge.trial.obligations import listed
from kernelgauge.trial.records import Trial


def _rounded_up(sharpness: float | None) -> float | None:
    """Round to one digit, with a factor of two for the further runs that a failure is given."""
    return float(f"{2 * sharpness:.0e}") if sharpness else sharpness


class Coverage:
    """This is only for the report. The ledger has the evidence that decides a pass."""

    def __init__(self, ledger: Ledger, *, on_a_gpu: bool) -> None:
        self._ledger = ledger
        self.cases = CaseSummary(mode="hardware" if on_a_gpu else "native")
        self.guarantees: dict[str, bool] = {}  # whether each one that was tested held
        self.notes: list[str] = []
        self._lines: set[SourceLine] = set()
        self._call_lines: set[SourceLine] = set()
        self._lines_reached: set[SourceLine] = set()
        self._branches: dict[ConstexprBranch, bool] = {}
        self._specializations: set[object] = set()  # those whose branches are in `_branches`
        self._configs: set[str] = set()
        self._configs_reached: set[str] = set()
        self._excused_cases = 0

    @property
    def code(self) -> CodeCoverage:
        return CodeCoverage(
            lines=frozenset(self._lines),
            call_lines=frozenset(self._call_lines),
            lines_reached=frozenset(self._lines_reached),
            branches=dict(self._branches),
        )

    @property
    def configs(self) -> ConfigCoverage:
        return ConfigCoverage(frozenset(self._configs), frozenset(self._configs_reached))

    def add_engine(self, trial: Trial) -> None:
        for launch in trial.kernel.launches:
            if launch.engine is bridge.EngineKind.EMULATOR and self.cases.mode == "native":
                self.cases = replace(self.cases, mode=launch.engine.value)
            if launch.cuda_arch is not None:
                archs = self.cases.cuda_archs | {launch.cuda_arch}
                self.cases = replace(self.cases, cuda_archs=archs)

    def add_code(self, trial: Trial) -> None:
        self.add_engine(trial)
        for launch in trial.kernel.launches:
            self._lines |= launch.lines
            self._call_lines |= launch.call_lines
            self._lines_reached |= launch.lines_reached
            self._add_branches(launch)
            self._configs.update(f"{launch.kernel}: {config}" for config in launch.configs)
            if not (launch.trial or trial.unchecked):
                self._configs_reached.add(f"{launch.kernel}: {launch.config}")
        if trial.repeats.varies:
            self.guarantees[Guarantee.DETERMINISTIC] = False
        self.notes += [note for note in trial.notes if note not in self.notes]

    def _add_branches(self, launch: bridge.Launch) -> None:
        key = launch.kernel, launch.lines, repr(launch.constants)
        if launch.lines and key not in self._specializations:
            self._specializations.add(key)
            for branch, is_selected in by_constants(launch.kernel, launch.lines, launch.constants):
                self._branches[branch] = self._branches.get(branch, False) or is_selected

    def add_case(self, trial: Trial) -> None:
        """Call this once the ledger has the trial."""
        self.add_code(trial)
        if trial.unchecked:
            return
        ledger, evidence = self._ledger, trial.outputs.evidence
        outputs = dict(self.cases.outputs)
        for name in evidence.compared:
            before = outputs.get(name, OutputCoverage())
            outputs[name] = OutputCoverage(
                cases=before.cases + 1,
                judged=before.judged + int(name in evidence.judged),
                exact=before.exact + int(name in evidence.exact),
                sharpness=_rounded_up(ledger.evidence.sharpness.get(name)),
            )
        self.cases = replace(
            self.cases, count=ledger.cases, margin=ledger.evidence.margin, outputs=outputs
        )
        self._excused_cases += evidence.excused

    def add_guarantee(self, trial: Trial) -> None:
        name = trial.sample.case.guarantee
        if name and not (trial.guarantee_untested or trial.unchecked):
            self.guarantees[name] = self.guarantees.get(name, True) and not trial.findings

    def forget_guarantee(self, name: Guarantee) -> None:
        """Say nothing of a guarantee once one of its trials could not be judged."""
        self.guarantees.pop(name, None)

    def closing_notes(self, dtype: str, *, is_unchecked: bool) -> list[str]:
        """What a search that ended with no failure could not judge in full."""
        ledger, evidence = self._ledger, self._ledger.evidence
        notes = []
        if self._excused_cases:
            notes.append(
                f"in {dtype}, {self._excused_cases} of the cases had elements whose precision "
                "could not be judged: the reference itself overflows there, or rounding leaves no "
                "sure digit"
            )
        if ledger.stopped:
            notes.append(
                f"in {dtype}, a known fault left no values to compare in {ledger.stopped} "
                f"of {self.cases.count} cases"
            )
        nonzero = {name for name, plant in evidence.caught if plant is Plant.ZEROS}
        if not is_unchecked and (zero := sorted(evidence.owed - nonzero)):
            notes.append(f"the right value was zero in every case for {listed(zero)}")
        return notes
