"""Tensor descriptors, through which a card from Hopper on copies whole tiles with no masks (TMA).

A kernel gets one from `triton.heuristics`, once its config is known. Where it gets None instead,
it reads the same tiles through pointers.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

# A descriptor's start and strides must be multiples of this many bytes.
ALIGNMENT = 16
LARGEST_INDEX = 2**31 - 1
LARGEST_STRIDE = 2**40 - 1  # in bytes


def from_hopper_on(tensor: Tensor) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(tensor.get_device()) >= (9, 0)


def descriptor(tensor: Tensor, block: Sequence[int]) -> TensorDescriptor | None:
    """For tiles of shape `block`, unless the card or the layout rules that out."""
    *outer, inner = tensor.stride()
    steps = [stride * tensor.itemsize for stride in outer]
    readable = (
        inner == 1
        and tensor.data_ptr() % ALIGNMENT == 0
        and all(0 < step <= LARGEST_STRIDE and step % ALIGNMENT == 0 for step in steps)
        and all(0 < length <= LARGEST_INDEX for length in tensor.shape)
        and from_hopper_on(tensor)
    )
    return TensorDescriptor.from_tensor(tensor, list(block)) if readable else None
