"""Advise on a small difference in logic, with a value for `approximates` that has been tried.

One failing case says little of what other inputs need, so the op is judged again under each value.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Final

from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import Op
from kernelgauge.model.options import Tolerance
from kernelgauge.model.status import Failure
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import triage

# Above the last of these an error of 10% might pass, which would leave the op unchecked.
_VALUES: Final = (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
_ADVICE: Final = "If the kernel approximates on purpose, write the same formula in the reference"


def _approximating(op: Op, value: float) -> Op:
    tolerances = {"": Tolerance(), **op.tolerance}
    for output, tolerance in tolerances.items():
        tolerances[output] = replace(tolerance, approximates=max(tolerance.approximates, value))
    return replace(op, tolerance=tolerances)


def _has_wrong_values(op: Op, trials: Iterable[Trial]) -> bool:
    for trial in trials:
        if new := triage(op, trial).new:
            return any(finding in trial.outputs.mismatches for finding in new)
    return False


def _tried_value(op: Op, least: float, trials_of: Callable[[Op], Iterable[Trial]]) -> float | None:
    values = [value for value in _VALUES if value > least]
    for at, value in enumerate(values):
        changed = _approximating(op, value)
        try:
            if not _has_wrong_values(changed, trials_of(changed)):
                # The next value leaves room for other seeds, dtypes and workloads.
                return values[min(at + 1, len(values) - 1)]
        except UsageError:  # The next check will report it, once this finding is fixed.
            break
    return None


def with_advice(
    op: Op, failures: Sequence[Failure], trials_of: Callable[[Op], Iterable[Trial]]
) -> list[Failure]:
    """`trials_of` judges a changed op as the caller has judged `op`."""
    if not (least := max((failure.finding.approximates for failure in failures), default=0)):
        return list(failures)
    advice = f"{_ADVICE}."
    if value := _tried_value(op, least, trials_of):
        advice = f"{_ADVICE}, or else declare kg.tol(approximates={value:g})."
    advised = []
    for failure in failures:
        finding = failure.finding
        if finding.approximates:
            finding = replace(finding, message=f"{finding.message} {advice}")
        advised.append(replace(failure, finding=finding))
    return advised
