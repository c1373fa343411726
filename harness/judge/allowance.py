"""How far each element of a result may lie from the oracle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import torch

from kernelgauge.judge.noise import GAIN
from kernelgauge.judge.oracle import WIDER

_DEVIATIONS: Final = 8.0
_ULPS: Final = 2.0
_REFERENCE_ERRORS: Final = 2.0
_JUMP: Final = 1.1  # a near tie that flipped in any noisy run may flip in the kernel
# A few runs may by chance leave one element unmoved, so no allowance is below the result's
# typical error. Mask values are left out of that error, since the rounding of -1e30 says nothing
# about the scores beside it. They are known by being large, and far above all else in the result.
_LEAST_MASK_VALUE: Final = 8192.0
_MASK_GAP: Final = 256.0
# Once the noise is as large as the result, it no longer predicts the error: the exaggerated errors
# of a noisy run saturate, while real rounding may give an outlier. Then only gross errors count.
_NO_DIGITS_LEFT: Final = 0.5
_GROSS: Final = 64.0
# In a long chain of operators errors multiply, so they have tails that a few runs miss.
# The allowance grows with how far the noise exceeds this many ulps, up to a limit.
_UNAMPLIFIED_ULPS: Final = 2.0
_MOST_FOR_TAILS: Final = 4.0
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
    overflows: torch.Tensor | None  # where the reference and the oracle differ on being finite
    chaotic: torch.Tensor | None  # where rounding alone decides the value: any value may be right


def _mask_values(expected: torch.Tensor) -> torch.Tensor | None:
    sizes = expected.abs().nan_to_num_(0, 0)
    top = float(sizes.max())
    if top < _LEAST_MASK_VALUE:
        return None
    high = sizes > 0.99 * top
    rest = float(sizes.masked_fill_(high, 0).max())
    return high if 0 < rest < top / _MASK_GAP else None


def _finite_distance(
    values: torch.Tensor, expected: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """With zero where only one of the two is finite, and a mask of those places."""
    apart = distance(values, expected)
    if apart.sum().isfinite():
        return apart, None
    unlike = apart.isinf()
    return apart.masked_fill_(unlike, 0), unlike


def allowance(
    expected: torch.Tensor,
    dtype: torch.dtype,
    reference: torch.Tensor | None,
    noisy: Sequence[torch.Tensor],
    scale: float = 1.0,
    *,
    deep: bool = False,
) -> Allowance:
    """From the oracle's values, the reference's own and those of noisy runs, all `as_numbers`.

    `deep` says that the reference is a long chain of operators.
    """
    own, overflows = _finite_distance(expected if reference is None else reference, expected)
    largest, squares, chaotic = torch.zeros_like(own), torch.zeros_like(own), None
    for values in noisy:
        apart, unlike = _finite_distance(values, expected)
        torch.maximum(largest, apart, out=largest)
        squares.addcmul_(apart, apart, value=1 / len(noisy))
        if unlike is not None:
            chaotic = unlike if chaotic is None else chaotic | unlike
    if dtype not in WIDER:  # discrete: only what a near tie was seen to change
        return Allowance(torch.maximum(largest, own) * scale, overflows, chaotic)

    masked = _mask_values(expected)
    unmasked_errors, unmasked_squares = (
        t if masked is None else t[~masked] for t in (own, squares)
    )
    noise, ulps = float(unmasked_squares.mean().sqrt()), ulp(expected, dtype)
    spread = squares.clamp(min=noise * noise).sqrt_().mul_(_DEVIATIONS / GAIN)
    spread = torch.maximum(spread, largest * _JUMP).add_(ulps, alpha=_ULPS)
    width = torch.maximum(spread, own.clamp(min=unmasked_errors.max()) * _REFERENCE_ERRORS)
    size = float(expected.square().nan_to_num_(0, 0).mean().sqrt())
    if noise > _NO_DIGITS_LEFT * size:
        scale *= _GROSS
        chaotic = torch.ones_like(width, dtype=torch.bool) if deep and size else chaotic
    elif deep and size:
        amplified = noise / GAIN / (size * torch.finfo(dtype).eps)
        scale *= min(max(amplified / _UNAMPLIFIED_ULPS, 1.0), _MOST_FOR_TAILS)
    return Allowance(width.mul_(scale).nan_to_num_(), overflows, chaotic)
