"""What one of the wrapper's own torch ops would move and compute on a GPU."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from kernelgauge.bridge.torch.dispatch.operators import flat

_NO_KERNEL = ("empty", "new_empty", "resize", "set_", "record_stream", "lift_fresh", "_unsafe_view")
_IGNORE_VALUES = (
    *("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_"),
    *("new_zeros", "new_ones", "new_full"),
)
# A gather reads only as much of its first argument as it selects, and a scatter touches only as
# much as it is given.
_GATHERS = ("index", "index_select", "gather", "embedding", "take")
_SCATTERS = ("index_put_", "index_add_", "index_copy_", "scatter_", "scatter_add_")

_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

Moves = list[tuple[torch.Tensor, int]]


def name_of(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def distinct_bytes(tensor: torch.Tensor) -> int:
    """The bytes of a tensor's distinct elements. An expanded dimension counts as one element."""
    if tensor.layout != torch.strided or not tensor.numel():
        return 0
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def syncs_with_host(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether the host must wait for the op, because a value or a shape comes from the data."""
    if name_of(op) == "index":
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name_of(op) == "repeat_interleave" and kwargs.get("output_size") is not None:
        return False
    return not _NEEDS_VALUES.isdisjoint(op.tags)


def moves(
    op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any
) -> tuple[Moves, Moves]:
    """The bytes read from and written to each tensor. Nothing, for a view or an allocation."""
    name = name_of(op)
    if op.is_view or torch.Tag.inplace_view in op.tags or name.startswith(_NO_KERNEL):
        return [], []
    first = flat(args[:1])
    rest = flat([*args[1:], *(value for key, value in kwargs.items() if key != "out")])
    outputs = first if name.endswith("_") else flat([result])
    written = [(tensor, distinct_bytes(tensor)) for tensor in outputs]
    read = [(tensor, distinct_bytes(tensor)) for tensor in dict.fromkeys([*first, *rest])]
    if name in _IGNORE_VALUES or name.endswith("_like"):
        read = read[len(first) :]
    elif name in _GATHERS:
        read[0] = first[0], min(read[0][1], written[0][1])
    elif name in _SCATTERS:
        given = max(tensor.numel() for tensor in rest) * first[0].element_size()
        read[0] = written[0] = first[0], min(written[0][1], given)
    return read, [move for move in written if move[1]]


def flops(
    op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any
) -> tuple[int, int]:
    """The FLOPs of an op: the total, and the part in matrix products.

    A pointwise op or a reduction counts as one operation for each element.
    """
    if op.overloadpacket in flop_registry:
        count = int(flop_registry[op.overloadpacket](*args, **kwargs, out_val=result))
        return count, count
    if {torch.Tag.pointwise, torch.Tag.reduction}.isdisjoint(op.tags) or name_of(op) == "clone":
        return 0, 0
    floats = [tensor for tensor in flat([args, result]) if tensor.is_floating_point()]
    return max((tensor.numel() for tensor in floats), default=0), 0
