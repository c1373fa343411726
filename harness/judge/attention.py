"""Two errors that every flash-style backward pass makes, and no reference does.

It recomputes the probabilities P from stored row statistics, so they are off by a factor that grows
with the scores. And it takes each row's sum(P * dP) from the stored output, as sum(O * dO), whose
error follows the terms inside dP = dO @ V' and not dP itself. The softmax may be written in any
way, so both are found by following values from an exponential to a matrix product.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

import torch

_MASK_VALUE: Final = 1e25  # a row maximum beyond this is that of a row that is masked out


@dataclass
class Trail:
    """What is known of one tensor."""

    shift: float = 0.0  # 1 plus the size of what was subtracted to make it, if anything was
    scores: float = 0.0  # it is made of exponentials of scores that were this large
    weights: torch.Tensor | None = None  # it is V, and was multiplied by this P
    drift: torch.Tensor | None = None  # it comes from dP, and dS is off by this


def follow_elementwise(
    name: str, sources: Sequence[tuple[torch.Tensor, Trail]], result: torch.Tensor
) -> Trail:
    """The trail of the result of any operator but a product. `sources` hold float64 values."""
    alike = [trail for values, trail in sources if values.numel() == result.numel()]
    trail = Trail(drift=next((one.drift for one in alike if one.drift is not None), None))
    if name == "sub" and len(sources) == 2 and result.numel():
        sizes = sources[1][0].abs()
        trail.shift = 1 + float(torch.where(sizes < _MASK_VALUE, sizes, 0).max())
    elif name in ("exp", "exp2"):
        trail.scores = max((one.shift for one in alike), default=0.0)
    else:
        trail.shift = max((one.shift for one in alike), default=0.0)
        trail.scores = max((one.scores for one in alike), default=0.0)
    return trail


def follow_product(
    factors: Sequence[tuple[torch.Tensor, Trail]],
    result: torch.Tensor,
    in_backward: bool,
    error_of: Callable[[torch.Tensor, int], torch.Tensor],
) -> Trail:
    """`error_of(sizes, terms)` draws the error of sums of that size over a stored output."""
    (left, left_trail), (right, right_trail) = factors
    if not in_backward:
        if left_trail.scores:
            right_trail.weights = left
        return Trail()
    # For some strides, autograd computes dP transposed.
    weights, keys = right_trail.weights, -1
    if weights is None and left_trail.weights is not None:
        weights, keys = left_trail.weights.mT, -2
    if weights is None or weights.shape != result.shape:
        return Trail()
    sizes = (left.square() @ right.square()).sqrt_()
    row_error = error_of((sizes * weights).sum(keys, keepdim=True), left.shape[-1])
    return Trail(drift=(weights * row_error).flatten())
