"""A second derivative is right, or raises."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Final

import torch

from kernelgauge.call import differentiable
from kernelgauge.generate.copies import tensors
from kernelgauge.model.case import PLAIN, Case
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.findings import Cause, Kind
from kernelgauge.model.op import Op
from kernelgauge.trial.guarantees.probe import Function, Probe
from kernelgauge.trial.records import Trial

BREACH: Final = "As the derivative of its gradient"
_PERIOD: Final = 16


def vary(op: Op, case: Case, index: int) -> Case:
    """Normal values: where a first derivative is merely large, a second one overflows."""
    specs = tuple(replace(spec, values=PLAIN.values) for spec in case.specs)
    return replace(case, specs=specs, frozen=0, unused=0)


def _is_once_differentiable(gradients: Sequence[torch.Tensor]) -> bool:
    """`once_differentiable` leaves a node that raises, which `autograd.grad` would pass by."""
    nodes: list[Any] = [tensor.grad_fn for tensor in gradients if tensor.grad_fn]
    seen = set(nodes)
    for node in nodes:
        fresh = {parent for parent, _ in node.next_functions if parent} - seen
        nodes += fresh
        seen |= fresh
    return any(node.name().endswith("::Error") for node in nodes)


def _gradient_of(op: Op, function: Function) -> Function:
    """The gradient of a loss that is quadratic in the results, so a linear op is tested too."""

    def gradient(**inputs: Any) -> dict[str, torch.Tensor]:
        starts, result = differentiable(inputs), function(**inputs)
        result = op.select(result, inputs) if op.select else result
        ends = [tensor for tensor in tensors(result).values() if tensor.requires_grad]
        # Multiples of a sixteenth, which no dtype rounds.
        weights = (torch.arange(end.numel(), device=end.device) * 7 % _PERIOD for end in ends)
        upstream = [
            end + (w.to(end.dtype) / _PERIOD).reshape(end.shape)
            for end, w in zip(ends, weights, strict=True)
        ]
        found = torch.autograd.grad(
            ends, [*starts.values()], upstream, create_graph=True, materialize_grads=True
        )
        if _is_once_differentiable(found):
            raise RuntimeError("it is differentiable only once")
        return dict(zip(starts, found, strict=True))

    return gradient


def test(probe: Probe) -> Trial | None:
    op, given = probe.op, differentiable(probe.sample.steps[0]).values()
    if (
        op.reference is None
        or op.mutates
        or not given
        or not all(tensor.numel() for tensor in given)
    ):
        return None
    loosest = {}
    if op.tolerance:
        loosest[""] = max(op.tolerance.values(), key=lambda tolerance: tolerance.scale)
    derived = replace(
        op,
        kernel=_gradient_of(op, op.kernel),
        reference=_gradient_of(op, op.reference),
        select=None,
        properties=(),
        tolerance=loosest,
    )
    probe = replace(probe, op=derived, sample=replace(probe.sample, upstream={}))
    if (run := probe.run()).has_refused:
        return replace(run.trial, findings=())
    try:
        trial = probe.judged()
    except DeclarationError:  # the reference has no second derivative
        return None
    findings = [
        finding
        for finding in trial.findings
        if finding.cause is not Cause.ROUNDING and finding.kind is not Kind.INPUT_MODIFIED
    ]
    return replace(trial, findings=tuple(findings))
