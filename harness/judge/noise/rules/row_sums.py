"""A flash-style backward takes each row's sum(P * dP) from the stored output, as sum(O * dO).

The error of that follows the terms inside dP = dO @ V', and not dP itself.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from kernelgauge.judge.noise.draw import Draw, Operand
from kernelgauge.judge.noise.rules.declared_precision import as_declared
from kernelgauge.judge.oracle.shadows import Shadow, Trail


def follow(
    draw: Draw,
    factors: Sequence[tuple[torch.Tensor, Shadow]],
    result: torch.Tensor,
    in_backward: bool,
) -> Trail:
    """The trail of a matrix product's result."""
    (left, left_shadow), (right, right_shadow) = factors
    left_trail, right_trail = left_shadow.trail, right_shadow.trail
    if not in_backward:
        if left_trail.scores:
            right_shadow.trail = replace(right_trail, weights=left)
        return Trail()
    # For some strides, autograd computes dP transposed.
    weights, keys = right_trail.weights, -1
    if weights is None and left_trail.weights is not None:
        weights, keys = left_trail.weights.mT, -2
    if weights is None or weights.shape != result.shape:
        return Trail()
    sizes = ((left.square() @ right.square()).sqrt_() * weights).sum(keys, keepdim=True)
    steps = 1.0 if draw.half else math.sqrt(left.shape[-1])
    stored = as_declared(draw, draw.round(sizes, draw.half or torch.float32, steps))
    return Trail(drift=(weights * (stored - sizes)).flatten())


def disturb(draw: Draw, operand: Operand, wide: torch.Tensor) -> torch.Tensor:
    drift = operand.shadow.trail.drift
    if drift is None or len(drift) != len(operand.shadow.memory) or not operand.is_factor:
        return wide
    return wide + drift.as_strided(wide.shape, wide.stride(), operand.tensor.storage_offset())
