"""A second backward pass under `retain_graph` is right, or raises."""

from dataclasses import replace
from typing import Any, Final

import torch

from kernelgauge.call import differentiable
from kernelgauge.generate.copies import map_tensors, tensors
from kernelgauge.model.case import Case
from kernelgauge.model.op import Op
from kernelgauge.trial.guarantees.probe import Probe
from kernelgauge.trial.records import Trial

BREACH: Final = "In a second backward pass under retain_graph"


def vary(op: Op, case: Case, index: int) -> Case:
    return replace(case, frozen=0)


def test(probe: Probe) -> Trial | None:
    if (
        not differentiable(probe.sample.steps[0])
        or not probe.plain.outputs.gradients
        or probe.is_empty
    ):
        return None

    def after_one_backward(**inputs: Any) -> Any:
        starts = list(differentiable(inputs).values())
        result = probe.op.kernel(**inputs)
        if ends := [tensor for tensor in tensors(result).values() if tensor.requires_grad]:
            kept = map_tensors(lambda _, tensor: tensor.clone(), result)
            upstream = [torch.full_like(end, 0.75) for end in ends]
            torch.autograd.grad(ends, starts, upstream, retain_graph=True, allow_unused=True)
            return kept
        return result

    run = probe.run(after_one_backward)
    return (
        replace(run.trial, findings=())
        if run.has_refused
        else probe.held_to_plain(after_one_backward, run)
    )
