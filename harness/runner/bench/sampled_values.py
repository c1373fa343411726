"""Catch a result that is grossly wrong at a workload too large for the float64 oracle."""

from collections.abc import Mapping
from typing import Any

import torch

from kernelgauge.analyze.passes import Passes
from kernelgauge.call import FORWARD
from kernelgauge.generate.copies import tensors
from kernelgauge.model.op import Op
from kernelgauge.model.tree import is_under
from kernelgauge.runner.bench.subjects import fingerprint
from kernelgauge.timing.clock import TimedCall

# Far above any rounding, 8-bit included, and above a few tokens routed differently on a tie.
GROSS_ERROR = 0.25

SampledValues = Mapping[str, torch.Tensor]


def sample_values(op: Op, passes: Passes, phase: str, trial: TimedCall) -> SampledValues:
    """A sample of each float result, or of the largest gradient: a small one may be all noise."""
    torch.manual_seed(0)  # for an op that draws random numbers as its reference does
    trial.prepare()
    result: Any = trial.run()
    if phase != FORWARD:
        sizes = [leaf.numel() for leaf in passes.leaves]
        largest = result[sizes.index(max(sizes))]
        return {} if largest is None else {"the largest gradient": fingerprint(largest)}
    found = tensors(op.select(result, passes.inputs) if op.select else result, "result")
    for path, one in passes.written.items():
        if op.select is None and any(is_under(path, root) for root in op.mutates):
            found[path] = one
    return {path: fingerprint(one) for path, one in found.items() if one.is_floating_point()}


def gross_difference(actual: SampledValues, expected: SampledValues) -> str | None:
    """The name of the first part that is far from the reference's."""
    for name, wanted in expected.items():
        if name in actual and actual[name].shape == wanted.shape:
            finite = wanted.isfinite()
            scale = wanted[finite].norm()
            if scale and not (actual[name] - wanted)[finite].norm() <= GROSS_ERROR * scale:
                return name
    return None
