"""The card's own accumulation in a matrix product is ordinary, however large its error is.

So the kernel is judged with ideal sums, and what the card's sums change is then allowed for.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Final

import torch

from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.numerics import as_numbers, distance, rms
from kernelgauge.model.findings import SourceLine

_MARGIN: Final = 3.0  # for a card that is held to this allowance, and sums in another order


def with_ideal_sums(
    actual: torch.Tensor, modelled: torch.Tensor, ideal: torch.Tensor
) -> torch.Tensor:
    """`actual`, less what the card's sums change between two fresh calls.

    Whatever else sets it apart from a fresh call stays in it, such as stale state or a NaN.
    """
    if not actual.shape == modelled.shape == ideal.shape or actual.dtype != modelled.dtype:
        return actual
    wide = torch.cdouble if actual.is_complex() else torch.double
    own, fresh, best = (values.to(wide) for values in (actual, modelled, ideal))
    moved = torch.where(own == fresh, best, best + (own - fresh))
    return torch.where(own.isfinite(), moved, own).to(actual.dtype)


def allowing(ideal: Comparison, actual: torch.Tensor) -> tuple[Comparison, bool]:
    """Widen a comparison by what the card's sums change, and say if that is most of the error."""
    if ideal.margin > 1:
        return ideal, False
    actual = as_numbers(actual).reshape(ideal.actual.shape)
    change = distance(actual, ideal.actual).nan_to_num_(0, 0)
    allowed = ideal.allowed + _MARGIN * change.clamp(min=rms(change))
    is_largest = rms(change) > _MARGIN * rms(distance(ideal.actual, ideal.expected))
    return replace(ideal, actual=actual, allowed=allowed), is_largest


def warning(lines: Iterable[SourceLine], gpu: str) -> str:
    places = ", ".join(sorted(map(str, lines)))
    return (
        f"the tensor cores' own accumulation on the {gpu.upper()} is the largest error, "
        f"at {places}. To lessen it, add partial products in float32, as "
        "max_num_imprecise_acc does for fp8"
    )
