"""The coding of `torch.float4_e2m1fn_x2`, which torch can store but not convert.

Each element is one byte that holds two e2m1 numbers, the first in its low four bits.
"""

import itertools
from typing import Final

import torch

FLOAT4: Final = torch.float4_e2m1fn_x2
MAGNITUDES: Final = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NUMBERS: Final = (*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES))  # by code


def unpacked(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers of a float4 tensor, in float64 and with the shape `(*tensor.shape, 2)`."""
    pairs = tensor.detach().view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1)
    return torch.tensor(NUMBERS, dtype=torch.float64, device=tensor.device)[codes.int()]


def packed(numbers: torch.Tensor) -> torch.Tensor:
    """The float4 tensor that is nearest to `numbers`, whose last dimension holds the pairs.

    Ties go to the even code, and magnitudes above 6 saturate. The format has no NaN, which
    becomes 6, as it does in PTX.
    """
    if numbers.shape[-1:] != (2,):
        raise ValueError(f"the last dimension must hold pairs: the shape is {list(numbers.shape)}")
    numbers = numbers.detach().nan_to_num(MAGNITUDES[-1])
    sizes = numbers.abs()
    codes = numbers.signbit().to(torch.uint8) << 3
    for code, (below, above) in enumerate(itertools.pairwise(MAGNITUDES)):
        midpoint = (below + above) / 2
        codes += sizes >= midpoint if code % 2 else sizes > midpoint
    return (codes[..., 0] | codes[..., 1] << 4).view(FLOAT4)
