"""A flash-style backward recomputes the softmax from stored row statistics.

Its weights are then off by a factor that grows with the scores. The softmax may be written in any
way, so they are found by following values from a subtraction through an exponential.
"""

from collections.abc import Callable, Sequence
from typing import Final

import torch

from kernelgauge.judge.noise.draw import GAIN, Draw, Operand
from kernelgauge.judge.oracle.shadows import Trail

_ULPS: Final = 2.0  # by which a score, or its row's log-sum-exp, differs the second time
_OVERFLOWING_EXPONENT: Final = 8.0  # near enough to log(65504)
_MASKED_ROW: Final = 1e25  # a row maximum beyond this is that of a row that is masked out


def follow(
    name: str,
    sources: Sequence[tuple[torch.Tensor, Trail]],
    wide: Callable[[torch.Tensor], torch.Tensor],
    result: torch.Tensor,
) -> Trail:
    """The trail of the result of any operator but a product."""
    alike = [trail for tensor, trail in sources if tensor.numel() == result.numel()]
    drift = next((trail.drift for trail in alike if trail.drift is not None), None)
    shift = max((trail.shift for trail in alike), default=0.0)
    if name == "sub" and len(sources) == 2 and result.numel():
        sizes = wide(sources[1][0]).abs()
        return Trail(1 + float(torch.where(sizes < _MASKED_ROW, sizes, 0).max()), drift=drift)
    if name in ("exp", "exp2"):
        return Trail(scores=shift, drift=drift)
    return Trail(shift, max((trail.scores for trail in alike), default=0.0), drift=drift)


def disturb(draw: Draw, operand: Operand, wide: torch.Tensor) -> torch.Tensor:
    scores = operand.shadow.trail.scores
    if not (operand.in_backward and operand.shadow.forward and scores):
        return wide
    reach = GAIN * _ULPS * torch.finfo(torch.float32).eps * scores
    draw.overflowed |= reach > _OVERFLOWING_EXPONENT
    shape = (*wide.shape[:-1], 1) if draw.rng.random() < 0.5 else wide.shape
    return wide * draw.uniform(wide, shape, reach).clamp_(max=100).exp_()
