"""Copies of inputs that keep strides, offsets and aliasing."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from kernelgauge.bridge.memory import elements_of
from kernelgauge.model.tree import leaves, map_leaves

Tree = TypeVar("Tree")

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def tensors(tree: Any, path: str = "") -> dict[str, torch.Tensor]:
    return {at: leaf for at, leaf in leaves(tree, path).items() if isinstance(leaf, torch.Tensor)}


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """All of the memory that `tensor` lies in, gaps included."""
    return elements_of(tensor.untyped_storage(), torch.uint8)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    bits = _BITS.get(first.dtype.itemsize)
    first, second = first.detach().resolve_conj(), second.detach().resolve_conj()
    return bits is None or torch.equal(first.view(bits), second.view(bits))


def first_difference(
    ours: Mapping[str, torch.Tensor], theirs: Mapping[str, torch.Tensor]
) -> str | None:
    for name in [*ours, *theirs]:
        if name not in ours or name not in theirs or not same_bits(ours[name], theirs[name]):
            return name
    return None


def view_like(memory: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A tensor that lies in `memory` as `like` lies in its own."""
    empty = torch.empty(0, dtype=like.dtype, device=memory.device)
    return empty.set_(memory.untyped_storage(), like.storage_offset(), like.shape, like.stride())


def map_tensors(change: Callable[[str, torch.Tensor], torch.Tensor], tree: Tree) -> Tree:
    """Change each tensor once, so that one that is passed twice stays one."""
    done: dict[int, torch.Tensor] = {}

    def once(path: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) not in done:
            done[id(leaf)] = change(path, leaf)
        return done[id(leaf)]

    return map_leaves(once, tree)


def dress_like(copy: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """Make `copy` a leaf of the autograd graph, of the same sort as `original`."""
    if isinstance(original, torch.nn.Parameter):
        return torch.nn.Parameter(copy, original.requires_grad)
    return copy.requires_grad_(original.requires_grad)


def private_copy(
    inputs: Tree,
    device: torch.device | None = None,
    copy_storage: Callable[[str, torch.Tensor], torch.UntypedStorage | None] = lambda *_: None,
) -> Tree:
    """Fresh memory for every tensor. Each that requires grad becomes a leaf of its own.

    `copy_storage` may make the copy, given a tensor's path and the tensor.
    """
    memories: dict[torch.UntypedStorage, torch.Tensor] = {}

    def copy(path: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided or tensor.is_quantized:
            return dress_like(tensor.detach().to(device, copy=True), tensor)
        storage = tensor.untyped_storage()
        if storage not in memories:
            if (own := copy_storage(path, tensor)) is None:
                memories[storage] = raw_bytes(tensor).to(device, copy=True)
            else:
                memories[storage] = torch.empty(0, dtype=torch.uint8, device=own.device).set_(own)
        return dress_like(view_like(memories[storage], tensor), tensor)

    return map_tensors(copy, inputs)
