"""Hold one result to an allowance around the oracle."""

import torch

from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.noise.allowance import Allowance
from kernelgauge.judge.numerics import all_finite, distance
from kernelgauge.judge.oracle.shadows import WIDER


def compare(
    name: str,
    dtype: torch.dtype,
    actual: torch.Tensor,
    expected: torch.Tensor,
    allowance: Allowance,
    *,
    overflows: bool = False,
    logic_has_passed: bool = False,
) -> Comparison:
    """With `overflows`, the reference's own arithmetic leaves the dtype's range on this input."""
    error = distance(actual, expected)
    ratio = (error / allowance.width).nan_to_num_(0, torch.inf)  # 0 / 0: exact, as required
    if dtype not in WIDER:
        ratio.masked_fill_(ratio <= 1, 0)  # a flipped near tie is no step toward failing
    undecided = allowance.chaotic
    if dtype.is_floating_point and not all_finite(error):
        unlike = error.isinf()
        at_edge = expected.isfinite() & (expected.abs() + allowance.width >= torch.finfo(dtype).max)
        ratio.masked_fill_(unlike & at_edge & ~(actual * expected < 0), 0)
        lost = unlike & ~actual.isfinite() if overflows else torch.zeros_like(unlike)
        if allowance.overflows is not None:
            lost |= unlike & allowance.overflows
        undecided = lost if undecided is None else undecided | lost
    # A code does not show that it was made of an infinity, so only an exact run can judge it.
    if overflows and logic_has_passed and dtype not in WIDER:
        undecided = ratio > 1
    if allowance.any_finite:
        finite = error.isfinite()
        undecided = finite if undecided is None else undecided | finite
    excused, allowed = 0, allowance.width
    if undecided is not None:
        excused = int((undecided & (ratio > 1)).sum())
        ratio.masked_fill_(undecided, 0)
        allowed = allowed.masked_fill(undecided, torch.inf)
    return Comparison(name, dtype, actual, expected, allowed, ratio, excused)
