"""How far each element of a result may lie from the oracle."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Final

import torch

from kernelgauge.judge.noise import GAIN
from kernelgauge.judge.oracle import WIDER

_DEVIATIONS: Final = 8.0
_ULPS: Final = 2.0
_REFERENCE_ERRORS: Final = 2.0
_JUMP: Final = 1.1  # a near tie that flipped in any noisy run may flip in the kernel
# Elements lend each other their errors, but not across a gap of this many binades in magnitude:
# the rounding of a mask value of -1e30 says nothing about the scores beside it.
_GAP: Final = 12
_EXPONENT_BITS: Final = 0x7FF << 52


def as_numbers(tensor: torch.Tensor) -> torch.Tensor:
    """Real values that can be subtracted: float64, but int64 stays, since it may not fit."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj()).double()
    if tensor.dtype == torch.uint64:
        return tensor.view(torch.int64)
    return tensor if tensor.dtype == torch.int64 else tensor.double()


def distance(values: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Zero where both are the same infinity or both NaN; infinite where only one is."""
    apart = (values - expected).double().abs_()
    if not apart.sum().isfinite():
        same = (values == expected) | (values.isnan() & expected.isnan())
        apart = apart.nan_to_num_(torch.inf, torch.inf).masked_fill_(same, 0)
    return apart


def ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The spacing of `dtype` at each of `values`; 1 for integers."""
    if not dtype.is_floating_point:
        return torch.ones_like(values, dtype=torch.float64)
    info = torch.finfo(dtype)
    binade = (values.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    return binade.clamp_(info.tiny, info.max).mul_(info.eps)


@dataclass(frozen=True)
class Allowance:
    width: torch.Tensor  # finite
    unstable: torch.Tensor | None  # where rounding alone decides whether the value is finite


def _groups(expected: torch.Tensor) -> list[torch.Tensor | None]:
    """Masks of the elements of like magnitude, or [None] if that is all of them."""
    exponents = (expected.view(torch.int64) & _EXPONENT_BITS) >> 52
    present = torch.bincount(exponents.flatten(), minlength=2048)[1:2047].nonzero().flatten() + 1
    cuts = present[1:][present.diff() > _GAP].tolist()[-3:]
    if not cuts:
        return [None]
    edges = [0, *cuts, 2048]
    return [(exponents >= low) & (exponents < high) for low, high in pairwise(edges)]


def allowance(
    expected: torch.Tensor,
    dtype: torch.dtype,
    reference: torch.Tensor | None,
    noisy: Sequence[torch.Tensor],
    scale: float = 1.0,
) -> Allowance:
    """From the oracle's values, the reference's own and those of noisy runs, all `as_numbers`."""
    unstable = None

    def finite_distance(values: torch.Tensor) -> torch.Tensor:
        nonlocal unstable
        apart = distance(values, expected)
        if not apart.sum().isfinite():
            unstable = apart.isinf() if unstable is None else unstable | apart.isinf()
            apart.nan_to_num_(0, 0)
        return apart

    zero = torch.zeros_like(expected, dtype=torch.float64)
    own = zero if reference is None else finite_distance(reference)
    largest, squares = zero, zero
    for values in noisy:
        apart = finite_distance(values)
        largest, squares = torch.maximum(largest, apart), torch.addcmul(squares, apart, apart)
    squares = squares / max(len(noisy), 1)
    if dtype not in WIDER:  # discrete: only what a near tie was seen to change
        return Allowance(torch.maximum(largest, own) * scale, unstable)

    floor = zero
    for group in _groups(expected):
        errors, spread = (own, squares) if group is None else (own[group], squares[group])
        if errors.numel():
            floor = (
                floor
                + (1.0 if group is None else group.double()) * _REFERENCE_ERRORS * errors.max()
            )
            typical = spread.mean().nan_to_num(0, 0)
            pooled = squares.clamp(min=typical)
            squares = pooled if group is None else torch.where(group, pooled, squares)
    spread = torch.maximum(squares.sqrt_().mul_(_DEVIATIONS / GAIN), largest * _JUMP)
    width = torch.maximum(spread.add_(ulp(expected, dtype), alpha=_ULPS), floor)
    return Allowance(width.mul_(scale).nan_to_num_(), unstable)
