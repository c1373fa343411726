"""Compare the kernel's exact run with the oracle, element by element.

Both ran in float64. They may still differ by constants that were rounded to float32, and by
cancellation in float64. Perturbed runs of each side show what that does to each element, so an
element's allowance follows the sizes of its own terms, and never another element's.
"""

from collections.abc import Iterator
from typing import Final

import torch

from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.noise.allowance import FLIPS
from kernelgauge.judge.numerics import all_finite, distance
from kernelgauge.judge.oracle.rounders import DEVIATIONS
from kernelgauge.judge.oracle.shadows import WIDER
from kernelgauge.model.findings import Cause

_RELATIVE: Final = 2.0**-20  # a constant that was written with seven digits is this far off
# An element's rounding error tells the size of its terms at no cost. This share of it is far above
# float64's own error, and even in bfloat16 it is no more than a perturbed run's.
_OF_ROUNDING: Final = 2.0**-16
# A near tie flips in about half of the runs, so these many miss one in 65,000. A result in which
# few elements are wrong may hold many ties, and gets more runs.
RUNS: Final = 16
RUNS_FOR_TIES: Final = 64
_FEW_WRONG: Final = 0.01


def _count_wrong(ratio: torch.Tensor) -> int:
    """Check max() first: it is five times faster than counting, and usually enough."""
    return int((ratio > 1).sum()) if ratio.numel() and float(ratio.max()) > 1 else 0


def compare_exact(
    name: str,
    dtype: torch.dtype,
    exact: torch.Tensor,
    expected: torch.Tensor,
    changes: tuple[Iterator[torch.Tensor], Iterator[torch.Tensor]],
    *,
    as_they_are: tuple[torch.Tensor, torch.Tensor],
    approximation: torch.Tensor | float = 0.0,
    least_runs: int = 0,
    most_runs: int = RUNS_FOR_TIES,
) -> Comparison:
    """`changes` gives, for each side, how far its perturbed runs move each element.

    `as_they_are` has what the kernel and the reference gave with their roundings.
    An element that is not finite on either side is left to the comparison of the kernel as it is.
    An integer that is right as it is hides no error, and a bisection may need rounding to end.
    """
    error = distance(exact, expected)
    deviations = DEVIATIONS if dtype in WIDER else FLIPS
    if dtype not in WIDER:
        error.masked_fill_((as_they_are[0] == expected) | (as_they_are[0] == as_they_are[1]), 0)
        width = torch.zeros_like(error) + approximation
    else:
        info = torch.finfo(dtype)
        # No input can show a difference that is below the result's least subnormal.
        width = expected.abs().double().mul_(_RELATIVE)
        width += info.tiny * info.eps / 2 + approximation
        for rounded, wide in zip(as_they_are, (exact, expected), strict=True):
            width.add_((rounded - wide).abs_().nan_to_num_(0, 0), alpha=_OF_ROUNDING)
        if not all_finite(error + width):
            width.masked_fill_(~(exact.isfinite() & expected.isfinite()), torch.inf)
    allowed, runs, side = width, 0, 0
    ratio = (error / allowed).nan_to_num_(0, torch.inf)
    wrong = _count_wrong(ratio)
    while runs < most_runs:
        may_be_ties = dtype not in WIDER or wrong <= _FEW_WRONG * error.numel()
        if (not wrong and runs >= least_runs) or (runs >= RUNS and not may_be_ties):
            break
        allowed, runs = torch.maximum(allowed, width + next(changes[side]) * deviations), runs + 1
        ratio = (error / allowed).nan_to_num_(0, torch.inf)
        before, wrong = wrong, _count_wrong(ratio)
        if 4 * wrong >= before:  # This side explained little, so the other has its turn.
            side = 1 - side
    return Comparison(
        name,
        dtype,
        exact,
        expected,
        allowed,
        ratio,
        cause=Cause.LOGIC,
        needs_exact_run=True,
        is_measured=runs >= least_runs > 0,
    )
