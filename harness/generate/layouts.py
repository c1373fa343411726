"""The ways a tensor can lie in memory."""

import math
from collections.abc import Sequence
from typing import Final

import numpy as np
import torch

from kernelgauge.generate.float4 import FLOAT4

LAYOUTS: Final = ("contiguous", "transposed", "sliced", "row gaps", "offset", "expanded")
_FLOAT4_GAP: Final = 0x77  # a pair of sixes, since the format has no NaN


def _strides(shape: Sequence[int], order: Sequence[int], step: int, gap: int) -> list[int]:
    """Strides with `order[-1]` innermost, `step` between elements and `gap` after each row."""
    strides, reach = [0] * len(shape), step
    for place, dim in enumerate(reversed(order)):
        strides[dim] = reach
        reach = reach * shape[dim] + (gap if place == 0 else 0)
    return strides


def lay_out(
    values: torch.Tensor, layout: str, rng: np.random.Generator, *, whole_rows: bool = False
) -> torch.Tensor:
    """`values` in another layout. With `whole_rows`, the last stride stays 1.

    Gaps hold NaN, so that a kernel that reads them is wrong on hardware too.
    """
    if values.dtype == FLOAT4:  # Torch can fill and copy it only as bytes.
        pairs = values.view(torch.uint8)
        return _lay_out(pairs, layout, rng, whole_rows, _FLOAT4_GAP).view(FLOAT4)
    return _lay_out(values, layout, rng, whole_rows, math.nan)


def _lay_out(
    values: torch.Tensor, layout: str, rng: np.random.Generator, whole_rows: bool, filler: float
) -> torch.Tensor:
    shape, rank = values.shape, values.dim()
    free = rank - whole_rows  # the leading dimensions, whose strides may be anything
    if layout == "contiguous" or values.numel() == 0:
        return values
    if layout == "expanded":
        dims = [dim for dim in range(free) if shape[dim] > 1]
        if dims and rng.random() >= 0.3:  # Mostly only one dimension is expanded.
            dims = [rng.choice(dims)]
        for dim in dims:
            values = values.narrow(int(dim), 0, 1)
        return values.clone(memory_format=torch.contiguous_format).expand(shape)

    order, step, gap, offset = list(range(rank)), 1, 0, 0
    if layout == "offset":
        offset = int(rng.choice([1, 3, 16]))
    elif layout == "transposed" and free >= 2:
        first, second = rng.choice(free, 2, replace=False)
        order[first], order[second] = order[second], order[first]
    elif not whole_rows and (layout == "sliced" or rank < 2):
        step = int(rng.integers(2, 4))
    elif rank:
        gap = int(rng.choice([1, 5, 16, shape[-1]]))
    strides = _strides(shape, order, step, gap)
    extent = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    memory = torch.full((extent + gap,), filler, dtype=values.dtype, device=values.device)
    return memory.as_strided(shape, strides, offset).copy_(values).detach()


def overlaps_itself(tensor: torch.Tensor) -> bool:
    return any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True))
