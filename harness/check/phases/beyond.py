"""Cases just outside the declaration. The user has not claimed them, so they give warnings.

A kernel may refuse such a case. It gets a warning if it is silently wrong or leaves its memory.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.coverage import Coverage
from kernelgauge.check.failures.log import FindingLog
from kernelgauge.judge.judgement import Effort
from kernelgauge.model.case import Case
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.findings import Finding
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op
from kernelgauge.model.options import holds
from kernelgauge.trial.guarantees import case_for
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import required_rejection, silent_findings

_NONFINITE: Final = Guarantee.NONFINITE_INPUTS
# That guarantee's cases: -inf, NaN and inf in the first tensor, and then in the second and third.
_NONFINITE_CASES: Final = (0, 1, 3, 4, 5, 8, 9, 7, 11)
_LARGEST_SIZE: Final = 1 << 20  # a larger choice is a seed or a sentinel
_CASES_OF_A_COSTLY_OP: Final = 3  # for each departure


@dataclass(frozen=True)
class Departure:
    """One way of leaving the declaration. It gives one warning at most."""

    cases: Sequence[Case]
    param: str = ""  # the one whose listed choices it leaves, if any

    def explaining(self, finding: Finding, case: Case) -> Finding:
        if not self.param:
            return finding
        value = f"{self.param}={case.params[self.param]}"
        message = f"With {value}, which is none of its listed choices, {finding.message}"
        return replace(finding, message=message)


def integers_near(choices: Sequence[Any]) -> list[int]:
    """Between and beside the positive integers among `choices`, the likeliest to go wrong first.

    A list that counts up from zero names modes or axes, and has no neighbours.
    """
    integers = sorted({choice for choice in choices if type(choice) is int})
    sizes = [choice for choice in integers if 0 < choice <= _LARGEST_SIZE]
    if not sizes or (integers[0] <= 0 and integers[-1] - integers[0] == len(integers) - 1):
        return []
    least, most = sizes[0], sizes[-1]
    between = [(low + high) // 2 for low, high in itertools.pairwise(sizes)][:2]
    near = [least + 1, least // 4, *between, least * 3 // 4, least // 2, most * 2]
    return [value for value in dict.fromkeys(near) if value > 0 and value not in integers]


def _with_other_choices(op: Op, case: Case, turn: int) -> Case:
    """Each case of a departure takes the next of each param's choices, where `where` allows."""
    params = dict(case.params)
    for name, spec in op.params.items():
        if isinstance(spec, tuple) and holds(op.where, params | {name: spec[turn % len(spec)]}):
            params[name] = spec[turn % len(spec)]
    return replace(case, params=params, first_call=False)


def departures(op: Op, opening_cases: Sequence[Case]) -> Iterator[Departure]:
    """The `opening_cases` are a small case and a ragged one."""
    bases = list(reversed(opening_cases))
    if _NONFINITE not in op.guarantees:
        turns = enumerate(_NONFINITE_CASES)
        yield Departure(
            [case_for(_NONFINITE, op, _with_other_choices(op, bases[0], n), at) for n, at in turns]
        )
    for name, spec in op.params.items():
        if not isinstance(spec, tuple):
            continue
        cases: list[Case] = []
        for turn, value in enumerate(integers_near(spec)):
            varied = (_with_other_choices(op, base, turn) for base in bases)
            tried = (replace(base, params={**base.params, name: value}) for base in varied)
            cases += itertools.islice((case for case in tried if _is_allowed(op, case)), 1)
        if cases:
            yield Departure(cases, name)


def _is_allowed(op: Op, case: Case) -> bool:
    try:
        return holds(op.where, case.params) and not required_rejection(op, case.params)
    except DeclarationError:  # A predicate need not be ready for such a value.
        return False


def trials_of(departure: Departure, runner: CaseRunner) -> Iterator[Trial]:
    """The trials that could be judged, with only those findings that a warning is given for."""
    judged = 0
    for case in departure.cases:
        try:
            trial = runner.run(case, Effort.SURE)
        except DeclarationError:  # The builder or the reference refuses it.
            continue
        # Another such case would cost as much, for as little.
        if trial.kernel.crashed or trial.unchecked:
            return
        if not trial.guarantee_untested:
            yield replace(trial, findings=silent_findings(trial))
            judged += 1
        if runner.budget.is_costly and judged >= _CASES_OF_A_COSTLY_OP:
            return


def look_beyond(runner: CaseRunner, log: FindingLog, coverage: Coverage) -> None:
    """Add to the log at most one warning for each way of leaving the declaration."""
    if not runner.tries_undeclared:
        return
    for departure in departures(runner.op, runner.opening_cases):
        with contextlib.suppress(DeclarationError):  # A `when` may not be ready for the case.
            for trial in trials_of(departure, runner):
                coverage.add_guarantee(trial)
                if new := log.new_warnings(trial):
                    warning, case = log.reporter.warning(trial, new[0].kind)
                    finding = departure.explaining(warning.finding, case)
                    log.warnings.append(replace(warning, finding=finding))
                if trial.findings:
                    break
