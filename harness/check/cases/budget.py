"""Decide when a search has run enough cases."""

import time
from typing import Final

from kernelgauge.check.settings import CheckSettings
from kernelgauge.trial.records import Trial
from kernelgauge.workers import isolation

# Without --examples a dtype gets between these numbers of cases. The fewest go three times through
# the kinds of value. Where it stops depends on counted work and not on a clock, so that the same
# seed gives the same cases. A unit of work is a second or two of one core.
FEWEST_CASES: Final = 54
MOST_CASES: Final = 200
_WORK: Final = 4.5
_WORK_PER_OPERATOR: Final = 6e-4
_WORK_PER_ELEMENT: Final = 3e-8
_WORK_PER_LAUNCH: Final = 3e-3
_CASES_PER_CONFIG: Final = 4
# Each declared guarantee gets this share of the cases that the work allows, within these limits.
_GUARANTEE_SHARE: Final = 0.05
_FEWEST_GUARANTEE_CASES: Final = 2
MOST_GUARANTEE_CASES: Final = 24
# A long search draws this many cases ahead for each one that it has run, so that other cores have
# work while one is held up by a slow case. It does so at any `-j`, since a case depends on what had
# been learned when it was drawn.
_AHEAD_PER_CASE: Final = 3
_MOST_AHEAD: Final = 256
_MOST_UNCHECKED: Final = 20  # with no checked case among them, there is no point in going on


def work_of(operators: int, elements: int, launches: int) -> float:
    return (
        operators * _WORK_PER_OPERATOR + elements * _WORK_PER_ELEMENT + launches * _WORK_PER_LAUNCH
    )


class Budget:
    def __init__(self, settings: CheckSettings) -> None:
        self._settings = settings
        self._started = time.monotonic()
        self.drawn = 0  # the cases so far, not counting the declaration's own `cases`
        self.cut_short = False  # The time budget ended the search.
        self._configs = self._checked = self._unchecked = 0
        self._work = 0.0

    def spend(self, trial: Trial, *, drawn: bool) -> None:
        if drawn:
            self.drawn += 1
        if trial.unchecked:
            self._unchecked += 1
        else:
            self._checked += 1
        launches = trial.kernel.launches
        for launch in launches:
            self._configs = max(self._configs, len(launch.configs))
        self._work += work_of(trial.reference.operators, trial.reference.elements, len(launches))

    @property
    def work_per_case(self) -> float:
        return self._work / max(self._checked, 1)

    @property
    def is_costly(self) -> bool:
        """Whether the fewest cases already take more than the work that a search is given."""
        return self.work_per_case * FEWEST_CASES > _WORK

    @property
    def _fewest_cases(self) -> int:
        """The drawn cases that run whatever they cost, unless one fails or time runs out."""
        if self._settings.examples is not None:
            return self._settings.examples
        return max(FEWEST_CASES, self._configs * _CASES_PER_CONFIG)

    @property
    def fewest_cases_left(self) -> int:
        return self._fewest_cases - self.drawn

    @property
    def cases_ahead(self) -> int:
        """How many cases may be drawn before the first of them has run."""
        if self.work_per_case * self._fewest_cases <= _WORK:
            return 1
        return min(_AHEAD_PER_CASE * self.drawn, _MOST_AHEAD)

    @property
    def has_given_up(self) -> bool:
        return not self._checked and self._unchecked >= _MOST_UNCHECKED

    def is_out_of_time(self) -> bool:
        """Call this only where cases are left to run, since it marks the search as cut short."""
        self.cut_short = self.cut_short or self._share_of_time() >= 1
        return self.cut_short

    def _share_of_time(self) -> float:
        # A search that was started again must get back to its crash, however long that takes.
        if self._settings.time_budget is None or not self.drawn or isolation.pending():
            return 0.0
        return (time.monotonic() - self._started) / max(self._settings.time_budget, 1e-9)

    @property
    def _share_of_cases(self) -> float:
        if self.has_given_up:
            return 1.0
        share = self.drawn / self._fewest_cases
        if self._settings.examples is not None:
            return share
        return min(share, max(self.drawn / MOST_CASES, self._work / _WORK))

    @property
    def share_done(self) -> float:
        return min(max(self._share_of_cases, self._share_of_time()), 1.0)

    def is_spent(self) -> bool:
        return self._share_of_cases >= 1 or self.is_out_of_time()


class GuaranteeBudget:
    """Only a case that can put the guarantee to the test counts."""

    def __init__(self, search: Budget, *, is_first_search: bool) -> None:
        allowed = _GUARANTEE_SHARE * _WORK / max(search.work_per_case, 1e-9)
        fewest = _FEWEST_GUARANTEE_CASES if is_first_search else 1
        allowed = min(max(allowed, fewest), MOST_GUARANTEE_CASES)
        self._left = 1 if search.cut_short else int(allowed)

    def spend(self, trial: Trial) -> None:
        if trial.sample.case.guarantee and not trial.guarantee_untested:
            self._left -= 1

    def is_spent(self) -> bool:
        return self._left <= 0
