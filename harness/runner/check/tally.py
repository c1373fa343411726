"""Count what a search has covered, and decide when that is enough."""

import time
from collections import Counter
from typing import Final

from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.op import Op
from kernelgauge.runner.check.results import DtypeResult
from kernelgauge.runner.check.settings import CheckSettings
from kernelgauge.runner.trial.expectation import names_result
from kernelgauge.runner.trial.run import Trial

# Without --examples a dtype gets between these numbers of cases: the fewest go three times through
# the rota of values. Where it stops depends on counted work and not on a clock, so that the same
# seed gives the same cases. A unit of work is a second or two of one core.
FEWEST_CASES: Final = 54
MOST_CASES: Final = 200
_WORK: Final = 4.5
_WORK_PER_OPERATOR: Final = 6e-4
_WORK_PER_ELEMENT: Final = 3e-8
_WORK_PER_LAUNCH: Final = 3e-3
_CASES_PER_CONFIG: Final = 4
_MOST_UNCHECKED: Final = 20  # with no checked case among them, there is no point in going on
_MOST_REASONS: Final = 3


class Tally:
    def __init__(self, op: Op, result: DtypeResult, settings: CheckSettings) -> None:
        self._op, self._result, self._settings = op, result, settings
        self._started = time.monotonic()
        self.launches = self.elements = 0
        self.cut_short = False  # by the time budget
        self._drawn = self._configs = self._excused = self._rejected = 0
        self._work = 0.0
        self._unchecked: Counter[str] = Counter()
        self._names: set[str] = set()
        self._compared: set[str] = set()
        self._telling: set[str] = set()

    def add(self, trial: Trial, *, pinned: bool = False) -> None:
        result = self._result
        self.launches += len(trial.launches)
        self.elements += trial.elements
        self._drawn += not pinned
        self._work += (
            trial.operators * _WORK_PER_OPERATOR
            + trial.elements * _WORK_PER_ELEMENT
            + len(trial.launches) * _WORK_PER_LAUNCH
        )
        if trial.launches and result.mode == "native":
            result.mode = "emulated"
        for launch in trial.launches:
            result.lines |= launch.lines
            result.lines_reached |= launch.lines_reached
            result.configs.update(f"{launch.kernel}: {config}" for config in launch.configs)
            self._configs = max(self._configs, len(launch.configs))
        result.notes += [note for note in trial.notes if note not in result.notes]
        if trial.unchecked:
            self._unchecked[trial.unchecked] += 1
            if trial.unchecked not in result.unchecked and len(result.unchecked) < _MOST_REASONS:
                result.unchecked.append(trial.unchecked)
            return
        result.cases += 1
        result.margin = max(result.margin, trial.margin)
        result.configs_reached.update(
            f"{launch.kernel}: {launch.config}" for launch in trial.launches if not launch.trial
        )
        self._names |= trial.names
        self._compared |= trial.compared
        self._telling |= trial.telling
        self._excused += bool(trial.excused)
        self._rejected += trial.rejected

    def share_done(self) -> float:
        settings = self._settings
        if not self._result.cases and self._unchecked.total() >= _MOST_UNCHECKED:
            return 1.0
        if settings.examples is not None:
            share = self._drawn / settings.examples
        else:
            fewest = max(FEWEST_CASES, self._configs * _CASES_PER_CONFIG)
            share = min(self._drawn / fewest, max(self._drawn / MOST_CASES, self._work / _WORK))
        if settings.time_budget is not None and self._drawn and share < 1:
            spent = (time.monotonic() - self._started) / max(settings.time_budget, 1e-9)
            self.cut_short = spent >= 1
            share = max(share, spent)
        return min(share, 1.0)

    def conclude(self) -> None:
        """Say what a search with no failure has not shown."""
        op, result = self._op, self._result
        if self.cut_short:
            result.notes.append("the time budget ended the search early")
        if self._excused:
            result.notes.append(
                f"in {result.dtype}, {self._excused} cases had elements that could not be judged: "
                "the reference itself overflows there, or rounding leaves no sure digit"
            )
        if result.unchecked or result.known:
            return
        for key in filter(None, op.tolerance):
            if self._names and not any(names_result(key, name) for name in self._names):
                if not self.cut_short and self._drawn >= FEWEST_CASES:
                    names = ", ".join(sorted(self._names))
                    raise DeclarationError(f"`tolerance` names {key}, but the results are {names}")
        if not self._compared:
            result.unchecked.append(
                "every case was one that the kernel must reject"
                if self._rejected == result.cases
                else "nothing was compared: the op gave no elements. An in-place op needs `mutates`"
            )
        elif not self._telling:
            idle = ", or one that does nothing," if op.mutates else ""
            result.unchecked.append(
                f"a kernel that gives zeros{idle} would pass every case in {result.dtype}"
            )
        elif vacuous := sorted(self._compared - self._telling - {"properties"}):
            names = ", ".join(vacuous[:6]) + ", ..." * (len(vacuous) > 6)
            result.notes.append(f"zeros or no change would have passed for {names}")
