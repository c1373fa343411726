"""Find each of the twin's weights and buffers among the model's.

A weight that both have becomes one input of a piece, so that its gradient can be compared. The
model may have it under another name, transposed, or joined with others, as a fused QKV is.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from kernelgauge.check.models.state import ModelTree, joined, tensors_of
from kernelgauge.check.models.trees import TreeLeaf, is_same
from kernelgauge.generate.copies import dress_like, private_copy
from kernelgauge.model.tree import is_under


@dataclass(frozen=True)
class Slot(TreeLeaf):
    """Stands for an input, or for a part of one, in a module's state or arguments."""

    name: str
    is_transposed: bool = False
    span: tuple[int, int, int] | None = None  # the dimension, start and length
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    needs_contiguous: bool = False

    def take(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        tensor = inputs[self.name]
        if self.is_transposed:
            tensor = tensor.mT
        if self.span is not None:
            tensor = tensor.narrow(*self.span)
        if self.shape is not None:
            tensor = tensor.reshape(self.shape)
        if self.dtype is not None:
            tensor = tensor.to(self.dtype)
        return tensor.contiguous() if self.needs_contiguous else tensor

    @property
    def is_whole(self) -> bool:
        return not (self.is_transposed or self.span or self.shape is not None)


def _named_tensors(tree: ModelTree) -> dict[str, torch.Tensor]:
    return {
        joined(path, leaf): tensor
        for module, state in tree.states.items()
        for leaf, tensor in tensors_of(state).items()
        for path in tree.paths[module]
    }


def _float_types(tree: ModelTree) -> set[torch.dtype]:
    weights = tree.root.parameters()
    return {w.dtype for w in weights if w.is_floating_point() and w.dtype.itemsize > 1}


class WeightLinks:
    def __init__(self, model: ModelTree, twin: ModelTree) -> None:
        self.ours, self.theirs = _named_tensors(model), _named_tensors(twin)
        first_names: dict[int, str] = {}
        # A tied weight goes by the first of its names.
        self.first_name = {
            name: first_names.setdefault(id(tensor), name) for name, tensor in self.ours.items()
        }
        # A twin that is wider as a whole runs in the model's dtypes. The judge widens it anyway.
        narrowest = min(_float_types(model), key=lambda dtype: dtype.itemsize, default=None)
        widths = [dtype.itemsize for dtype in _float_types(twin)]
        is_wider = narrowest is not None and min(widths, default=0) > narrowest.itemsize
        self.narrowed_to = narrowest if is_wider else None
        self.slots: dict[str, Slot] = {}  # by the twin's names
        self._link_by_name()
        self._link_by_values()
        self.shared = {slot.name for slot in self.slots.values()}

    def _fitted(self, slot: Slot, tensor: torch.Tensor) -> Slot | None:
        """The slot as the twin is to be given it, if it holds the values of the twin's `tensor`."""
        part, tensor = slot.take(self.ours).detach(), tensor.detach()
        if part.shape != tensor.shape:
            return None
        if part.dtype != tensor.dtype and part.is_floating_point() and tensor.is_floating_point():
            if self.narrowed_to is None:
                slot = replace(slot, dtype=tensor.dtype)
                part, tensor = part.double(), tensor.double()
            else:
                tensor = tensor.to(part.dtype)
        if not is_same(part, tensor):
            return None
        return replace(slot, needs_contiguous=tensor.is_contiguous() and not part.is_contiguous())

    def _link_by_name(self) -> None:
        by_identity = {
            id(tensor): Slot(self.first_name[name]) for name, tensor in self.ours.items()
        }
        for name, tensor in self.theirs.items():
            if name in self.ours and (slot := self._fitted(Slot(self.first_name[name]), tensor)):
                self.slots[name] = by_identity[id(tensor)] = slot
        for name, tensor in self.theirs.items():
            if id(tensor) in by_identity:
                self.slots.setdefault(name, by_identity[id(tensor)])

    def _link_by_values(self) -> None:
        """The nearest of the model's other tensors is taken, since many start as ones or zeros."""
        taken = {slot.name for slot in self.slots.values()}
        free = [name for name in dict.fromkeys(self.first_name.values()) if name not in taken]
        tied: dict[int, Slot | None] = {}
        for name, tensor in self.theirs.items():
            if name in self.slots:
                continue
            if id(tensor) not in tied:
                fitting = (self._fitted(slot, tensor) for slot in self._places(name, free))
                tied[id(tensor)] = next(filter(None, fitting), None)
            if slot := tied[id(tensor)]:
                self.slots[name] = slot
                if slot.span is None and slot.name in free:
                    free.remove(slot.name)

    def _places(self, name: str, free: list[str]) -> Iterator[Slot]:
        """Where the model may keep the twin's tensor of that name, the nearest places first."""
        tensor, scope, tried = self.theirs[name], name, set()
        while scope and tensor.numel() and tensor.layout == torch.strided:
            scope = scope.rpartition(".")[0]
            for other in free:
                if other in tried or (scope and not is_under(other, scope)):
                    continue
                tried.add(other)
                source = self.ours[other]
                if source.requires_grad and not isinstance(tensor, nn.Parameter):
                    continue
                if source.layout == torch.strided:
                    yield from self._places_in(Slot(other), tensor)
                if source.layout == torch.strided and source.dim() > 1:
                    yield from self._places_in(Slot(other, is_transposed=True), tensor)

    def _places_in(self, slot: Slot, tensor: torch.Tensor) -> Iterator[Slot]:
        source = slot.take(self.ours)
        if source.numel() == tensor.numel():
            yield slot if source.shape == tensor.shape else replace(slot, shape=tuple(tensor.shape))
        if source.dim() != tensor.dim():
            return
        longer = [dim for dim in range(source.dim()) if source.shape[dim] != tensor.shape[dim]]
        if len(longer) != 1:
            return
        [dim] = longer
        length = tensor.shape[dim]
        used = [link.span for link in self.slots.values() if link.name == slot.name and link.span]
        # A part lies at either end, or next to one that has been found.
        starts = {0, source.shape[dim] - length, *(start + size for _, start, size in used)}
        starts |= set(range(0, source.shape[dim], length))
        for start in sorted(starts):
            is_free = all(start >= at + size or start + length <= at for _, at, size in used)
            if is_free and 0 <= start <= source.shape[dim] - length:
                yield replace(slot, span=(dim, start, length))

    def for_twin(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of one of the twin's tensors, as wide as the model's and frozen if that is."""
        slot = self.slots.get(name)
        like = self.ours.get(slot.name if slot else name)
        made = tensor.detach()
        if self.narrowed_to and tensor.is_floating_point():
            if like is not None and like.is_floating_point() and like.dtype.itemsize > 1:
                made = made.to(like.dtype)
            elif isinstance(tensor, nn.Parameter):
                made = made.to(self.narrowed_to)
        made = dress_like(private_copy(made), tensor)
        return made if like is None else made.requires_grad_(like.requires_grad)

    def differing(self, names: list[str]) -> list[str]:
        """Those of the twin's tensors for which the model has other values under the same name."""
        return [name for name in names if name in self.ours and name not in self.slots]
