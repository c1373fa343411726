"""Tell a search's findings apart by their cause, so that it can go on past the first."""

from dataclasses import dataclass
from typing import Final

from kernelgauge.check.cases.budget import FEWEST_CASES
from kernelgauge.model.findings import Cause, Finding, Kind
from kernelgauge.model.op import Op
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import SILENT, triage

_MOST_CAUSES: Final = 5
_COST_OF_WRONG_VALUES: Final = 4  # in cases: such a verdict takes many runs, and its line more
_COST_OF_A_COSTLY_OP: Final = 3
_ABOUT_VALUES: Final = (Kind.MISMATCH, Kind.GRADIENT)


@dataclass(frozen=True)
class Sighting:
    """A finding, with the trial that has it."""

    trial: Trial
    finding: Finding

    @property
    def _has_finite_values(self) -> bool:
        seen = self.trial.outputs.mismatches.get(self.finding)
        return seen is not None and bool(seen.actual[seen.wrong].isfinite().all())

    def has_the_cause_of(self, other: "Sighting") -> bool:
        ours, theirs = self.finding, other.finding
        if ours.kind is not theirs.kind:
            return False
        if ours.kind is Kind.GUARANTEE:
            return ours.subject == theirs.subject
        if not (ours.source and theirs.source) or ours.source == theirs.source:
            return True
        if ours.kind not in _ABOUT_VALUES or ours.subject != theirs.subject:
            return False
        # One fault in one output may be blamed on several lines: where a NaN arises and where a
        # wrong number is stored, or whichever rounding weighs most in each case.
        both_round = ours.cause is theirs.cause is Cause.ROUNDING
        return both_round or not (self._has_finite_values and other._has_finite_values)


class Causes:
    """The causes that have been reported, and the budget for finding more.

    The calls go on past a reported fault that would not stop a GPU, such as a stray read. What
    else is wrong in such a call may merely follow from that fault, so it is held back. It counts in
    the end if the fault mostly does no harm, or if no case was free of the fault.
    """

    def __init__(self, op: Op) -> None:
        self._op = op
        self._reported: list[Sighting] = []
        self._cases_left = FEWEST_CASES
        self._held_back: tuple[Sighting, Finding] | None = None  # with the fault that came before
        self._cases_without_fault = 0  # They had values, and did not show a reported fault.
        self._cases_with_fault_alone = 0
        self._cases_with_fault_and_more = 0

    @property
    def is_spent(self) -> bool:
        return self._cases_left <= 0 or self.is_full

    @property
    def is_full(self) -> bool:
        return len(self._reported) >= _MOST_CAUSES

    @property
    def waived(self) -> dict[Kind, str]:
        kinds = {each.finding.kind for each in self._reported}
        return dict.fromkeys(kinds.intersection(SILENT), "it has been reported")

    def is_new(self, sighting: Sighting) -> bool:
        return not any(map(sighting.has_the_cause_of, self._reported))

    def add(self, sighting: Sighting) -> bool:
        """Record the sighting if its cause is new and there is room. Return whether it was."""
        if is_reported := self.is_new(sighting) and not self.is_full:
            self._reported.append(sighting)
        return is_reported

    def _waived_fault(self, trial: Trial) -> Finding | None:
        findings = triage(self._op, trial).new
        return next((each for each in findings if each.kind in self.waived), None)

    def new_in(self, trial: Trial) -> list[Sighting]:
        sightings = [Sighting(trial, finding) for finding in triage(self._op, trial).new]
        return list(filter(self.is_new, sightings))

    def independent_in(self, trial: Trial) -> list[Sighting]:
        """The trial's findings that have a new cause, and that follow from no reported one."""
        if self._waived_fault(trial) is None:
            return self.new_in(trial)
        faults = (each for each in self.new_in(trial) if each.finding.kind in SILENT)
        return [each for each in faults if each.finding.source is not None]

    def spend(self, trial: Trial, *, is_costly: bool) -> None:
        """Call this for each of the search's cases after its first failure."""
        cost = _COST_OF_WRONG_VALUES if trial.outputs.mismatches else 1
        self._cases_left -= cost * (_COST_OF_A_COSTLY_OP if is_costly else 1)
        if (fault := self._waived_fault(trial)) is None:
            if trial.outputs.values and not trial.outputs.is_empty:
                self._cases_without_fault += 1
        elif others := [each for each in self.new_in(trial) if each.finding.kind not in SILENT]:
            self._cases_with_fault_and_more += 1
            self._held_back = self._held_back or (others[0], fault)
        else:
            self._cases_with_fault_alone += 1

    def held_back(self) -> tuple[Sighting, Finding] | None:
        """The finding that was held back and the fault before it, if it counts in the end."""
        mostly_follows = self._cases_with_fault_and_more > self._cases_with_fault_alone
        if self._cases_without_fault and mostly_follows:
            return None
        return self._held_back
