"""The evidence of one call: which outputs must be compared, and whether that could have failed.

To show that it could, errors are planted in the kernel's real output. The judge must reject them.
"""

import contextlib
from collections.abc import Iterator

import torch

from kernelgauge.call import differentiable
from kernelgauge.generate.copies import tensors
from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.evidence import Evidence, Planted, family
from kernelgauge.judge.numerics import all_finite, as_numbers
from kernelgauge.judge.planted import Plant, is_an_error, plant_in, plants_for
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.options import holds
from kernelgauge.model.tree import GRAD, RESULT, is_under, map_leaves
from kernelgauge.trial.calls.returned import can_be_compared, result_leaves
from kernelgauge.trial.checks.properties import broken_properties
from kernelgauge.trial.records import CallRecord


def evidence_of(record: CallRecord, caught: Planted | None) -> Evidence:
    """Plant the errors that are not yet among those `caught`. With None, plant no error."""
    outputs = _delivered(record)
    known_wrong = {name for name in outputs if _is_known_wrong(record, name)}
    owed = [name for name in outputs if name not in known_wrong]
    passed = {
        name: comparison
        for name, comparison in record.comparisons.items()
        if comparison.margin <= 1
    }
    sharpest = {name: comparison.logic or comparison for name, comparison in passed.items()}
    measured = {
        family(name): comparison.sharpness
        for name, comparison in sharpest.items()
        if comparison.is_measured
    }
    evidence = Evidence(
        margin=max(
            (comparison.margin for comparison in passed.values() if comparison.is_measured),
            default=0.0,
        ),
        names=frozenset(record.outputs.values),
        owed=frozenset(map(family, owed)),
        known_wrong=frozenset(map(family, known_wrong)),
        compared=frozenset(map(family, record.comparisons)),
        obstacles={family(name): why for name in owed if (why := _obstacle(record, name))},
        judged=frozenset(
            family(name) for name, comparison in passed.items() if _is_judged(comparison)
        ),
        exact=frozenset(family(name) for name, comparison in passed.items() if comparison.logic),
        sharpness={name: share for name, share in measured.items() if share < 1},
        excused=any(comparison.excused for comparison in passed.values()),
    )
    if caught is None:
        return evidence
    for name in owed:
        if family(name) not in evidence.obstacles:
            evidence |= _planted(record, name, caught | evidence.caught)
    return evidence


def _delivered(record: CallRecord) -> list[str]:
    """The outputs that a caller gets values in: those of the reference, if there is one."""
    outputs, oracle = record.outputs, record.oracle
    names = list(outputs.values) if oracle is None else record.expected_names(oracle)
    if not record.backward_ended:
        names = [name for name in names if not name.endswith(GRAD)]
    elif not (oracle or outputs).gradients:
        names += _gradients_left_out(record)
    delivered = []
    for name in names:
        value = (oracle or outputs).values.get(name, torch.ones(()))
        has_elements = isinstance(value, torch.Tensor) and value.numel() > 0
        if has_elements or not can_be_compared(value):
            delivered.append(name)
    return delivered


def _gradients_left_out(record: CallRecord) -> list[str]:
    """The gradients that must be checked, although the reference gave none."""
    outputs = record.outputs
    given = {path: x for path, x in differentiable(outputs.inputs).items() if x.numel()}
    if outputs.is_differentiable:
        return [path + GRAD for path in given]
    results = tensors(outputs.values).values()
    if record.oracle is None and any(x.is_floating_point() and x.numel() for x in results):
        # A module's parameters require grad whether or not the op is meant for training.
        return [path + GRAD for path, x in given.items() if not isinstance(x, torch.nn.Parameter)]
    return []


def _is_known_wrong(record: CallRecord, name: str) -> bool:
    op = record.op
    if name.endswith(GRAD):
        kind = Kind.GRADIENT
    else:
        kind = Kind.PROPERTY if op.reference is None else Kind.MISMATCH
    wrong = Finding(kind, "", name)
    params = record.sample.case.params
    return any(rule.covers(wrong) and holds(rule.when, params) for rule in op.known)


def _obstacle(record: CallRecord, name: str) -> str | None:
    """Why the output cannot be compared, as a clause."""
    for side in filter(None, [record.outputs, record.oracle]):
        if name in side.values and not can_be_compared(side.values[name]):
            kind = type(side.values[name]).__name__
            if is_under(name, RESULT):
                return f"it is of type {kind}. Return tensors, or pick them with `select`"
            return f"it is of type {kind}. Pass its tensors in a list, a dict or a dataclass"
    if not name.endswith(GRAD):
        return None
    if record.oracle is not None and name not in record.oracle.values:
        return "the reference is not differentiable. Drop `grad=True` if that is meant"
    if record.oracle is None and name not in record.outputs.values:
        return "the kernel is not differentiable. Drop `grad=True` if that is meant"
    if record.derivatives is not None and (reason := record.derivatives.obstacle(name)):
        return f"there is no reference, and no exact run to differentiate, since {reason}"
    return None


def _is_judged(comparison: Comparison) -> bool:
    """Whether any element has a finite allowance."""
    widths = [part.allowed for part in (comparison, comparison.logic) if part]
    return any(all_finite(width) or (width < torch.inf).any() for width in widths if width.numel())


def _planted(record: CallRecord, name: str, caught: Planted) -> Evidence:
    actual = record.outputs.values.get(name)
    is_paired = record.judgement is None or name in record.comparisons
    if not (isinstance(actual, torch.Tensor) and is_paired):
        return Evidence()
    before = record.mutated_before.get(name)
    plants = [plant for plant in plants_for(actual, before) if (family(name), plant) not in caught]
    errors = [plant for plant in plants if _is_an_error(record, name, plant, before)]
    if not errors and not any(output == family(name) for output, _ in caught):
        errors = [Plant.OFFSET]
    rejected = {plant for plant in errors if _is_rejected(record, name, plant, before)}
    return Evidence(
        caught=frozenset((family(name), plant) for plant in rejected),
        missed=frozenset((family(name), plant) for plant in errors if plant not in rejected),
    )


def _is_an_error(record: CallRecord, name: str, plant: Plant, before: torch.Tensor | None) -> bool:
    if record.reference is not None:
        own = record.reference.values.get(name, record.outputs.values[name])
        return is_an_error(plant, own, record.comparisons[name].expected, before)
    own = record.outputs.values[name]
    exact = record.derivatives.exact_gradient(name) if record.derivatives else None
    return is_an_error(plant, own, as_numbers(own) if exact is None else exact, before)


def _is_rejected(record: CallRecord, name: str, plant: Plant, before: torch.Tensor | None) -> bool:
    if record.judgement is not None and record.rejects(name, plant, before):
        return True
    if name.endswith(GRAD):
        return record.derivatives is not None and record.derivatives.rejects(name, plant)
    if not record.op.properties:
        return False
    broken = _broken_properties(record, record.outputs.result)
    with _result_with(record, name, plant, before) as result:
        return bool(_broken_properties(record, result) - broken)


def _broken_properties(record: CallRecord, result: object) -> set[str]:
    findings = broken_properties(record.op, result, record.outputs.inputs, record.before)
    return {finding.subject for finding in findings}


@contextlib.contextmanager
def _result_with(
    record: CallRecord, name: str, plant: Plant, before: torch.Tensor | None
) -> Iterator[object]:
    """The kernel's whole result, with the error in the very tensors that the properties read."""
    outputs, result = record.outputs, record.outputs.result
    targets = [outputs.live[name]]
    if record.op.select is not None and is_under(name, RESULT):  # it may have made a copy
        targets = list(tensors(result_leaves(result, outputs.inputs)).values())
    elif name in outputs.converted:  # a number or a NumPy array, of which `live` is a copy
        planted = plant_in(plant, outputs.values[name])
        value = planted.numpy() if planted.dim() else planted.item()
        targets = []
        result = map_leaves(lambda path, leaf: value if path == name else leaf, result, RESULT)
    with contextlib.ExitStack() as stack:
        for target in targets:
            if target.numel() and target.layout == torch.strided:
                stack.callback(setattr, target, "data", target.data)
                target.data = plant_in(plant, target, before)
        yield result
