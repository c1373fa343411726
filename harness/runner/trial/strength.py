"""What one call's comparisons would have caught."""

import torch

from kernelgauge.call import mutated
from kernelgauge.judge.allowance import all_finite, as_numbers, distance
from kernelgauge.judge.compare import Comparison
from kernelgauge.judge.precision import rms
from kernelgauge.runner.trial.checks import properties
from kernelgauge.runner.trial.evidence import PROPERTIES, Evidence, family
from kernelgauge.runner.trial.records import CallRecord
from kernelgauge.runner.trial.sides import numbers_of


def evidence_of(record: CallRecord, so_far: Evidence) -> Evidence:
    before = mutated(record.op, record.before)
    passed = {name: one for name, one in record.comparisons.items() if one.margin <= 1}
    sharpest = {name: one.logic or one for name, one in passed.items()}
    fresh = {
        name: one for name, one in sharpest.items() if family(name) not in so_far.rejects_zeros
    }
    strict = {name for name, one in fresh.items() if _rejects_zeros(one, before.get(name))}
    significant = [name for name in fresh.keys() - strict if _is_significant(record, name)]
    measured = {family(name): one.sharpness for name, one in sharpest.items() if one.is_measured}
    compared, rejects_zeros = set(map(family, record.comparisons)), set(map(family, strict))
    if record.op.properties and not record.is_empty:
        compared.add(PROPERTIES)
        if not (rejects_zeros or so_far.rejects_zeros) and properties.rejects_zeros(record):
            rejects_zeros.add(PROPERTIES)
    return Evidence(
        margin=max((one.margin for one in passed.values() if one.is_measured), default=0.0),
        names=frozenset(record.outputs.values),
        compared=frozenset(compared),
        rejects_zeros=frozenset(rejects_zeros),
        significant=frozenset(map(family, significant)),
        judged=frozenset(family(name) for name, one in passed.items() if _is_judged(one)),
        exact=frozenset(family(name) for name, one in passed.items() if one.logic),
        sharpness={name: share for name, share in measured.items() if share < 1},
        excused=any(one.excused for one in passed.values()),
    )


def _is_judged(comparison: Comparison) -> bool:
    widths = [one.allowed for one in (comparison, comparison.logic) if one and one.allowed.numel()]
    return any(all_finite(one) or (one < torch.inf).any() for one in widths)


def _rejects_zeros(comparison: Comparison, before: object) -> bool:
    """A mutated input, which was `before`, must also fail if it is left as it was."""
    if isinstance(before, torch.Tensor):
        unchanged = as_numbers(before.detach())
        if unchanged.shape == comparison.expected.shape and not comparison.would_reject(unchanged):
            return False
    return comparison.would_reject(0)


def _is_significant(record: CallRecord, name: str) -> bool:
    """Whether the output is neither zero nor unchanged, by more than the reference's own error."""
    assert record.reference is not None
    expected, before = (
        record.comparisons[name].expected,
        mutated(record.op, record.before).get(name),
    )
    size = rms(expected.double())
    if isinstance(before, torch.Tensor) and as_numbers(before).shape == expected.shape:
        size = min(size, rms(distance(as_numbers(before.detach()), expected)))
    own = numbers_of([record.reference], 1, name, expected)
    return own is not None and rms(distance(own, expected)) < size / 2
