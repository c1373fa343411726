"""Distances, spacings and sizes of tensors of any dtype."""

import math
from typing import Final

import torch

from kernelgauge.generate.float4 import FLOAT4, unpacked

_EXPONENT_BITS: Final = 0x7FF << 52


def as_numbers(tensor: torch.Tensor) -> torch.Tensor:
    """Real values that can be subtracted: float64, but int64 stays, since it may not fit.

    The two parts of a complex number, or of a float4 pair, are a further dimension.
    """
    if tensor.dtype == FLOAT4:
        return unpacked(tensor)
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj()).double()
    if tensor.dtype == torch.uint64:
        return tensor.view(torch.int64)
    return tensor if tensor.dtype == torch.int64 else tensor.double()


def all_finite(sizes: torch.Tensor) -> bool:
    """For values that are not negative. A sum costs less than a test of each."""
    return math.isfinite(sizes.sum())


def distance(values: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Zero where both are the same infinity or both NaN; infinite where only one is."""
    apart = (values - expected).double().abs_()
    if not all_finite(apart):
        same = (values == expected) | (values.isnan() & expected.isnan())
        apart = apart.nan_to_num_(torch.inf, torch.inf).masked_fill_(same, 0)
    return apart


def epsilon(dtype: torch.dtype) -> float:
    """The spacing of a float type above 1. Torch gives half of it for float8_e5m2fnuz."""
    return 0.25 if dtype == torch.float8_e5m2fnuz else torch.finfo(dtype).eps


def ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The spacing of `dtype` at each of `values`; 1 for integers."""
    if not dtype.is_floating_point:
        return torch.ones_like(values, dtype=torch.float64)
    binade = (values.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    if dtype == FLOAT4:
        return binade.clamp_(1, 4).div_(2)
    info = torch.finfo(dtype)
    return binade.clamp_(info.tiny, info.max).mul_(epsilon(dtype))


def rms(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).square().mean().sqrt())


def coarseness(dtype: torch.dtype, standard: torch.dtype) -> float:
    """How many times larger the rounding errors of `dtype` are. It is at least 1."""
    if not (dtype.is_floating_point and standard.is_floating_point) or FLOAT4 in (dtype, standard):
        return 1.0
    return max(1.0, epsilon(dtype) / epsilon(standard))
