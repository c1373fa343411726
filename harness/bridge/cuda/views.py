"""The tensors that an extension's call knows of, and the addresses that lie in them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kernelgauge.bridge.launch_mode import current
from kernelgauge.bridge.memory import span_of
from kernelgauge.bridge.torch.fake_cuda.places import Place, place_of


@dataclass(frozen=True, eq=False)
class NamedView:
    """A tensor whose elements a kernel or a copy may touch."""

    name: str
    tensor: torch.Tensor
    is_on_gpu: bool

    @property
    def is_reachable(self) -> bool:
        """Whether a kernel can access it."""
        return self.is_on_gpu or place_of(self.tensor) is Place.PINNED


def named_tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in whatever pybind converts to containers of C++."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, list | tuple | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(item, torch.Tensor | list | tuple | Mapping):
                yield from named_tensors(f"{name}[{key!r}]", item)


def storage_address(tensor: torch.Tensor) -> int:
    """Where an extension finds the storage. A dry run makes up the address of one on `meta`."""
    if tensor.is_meta:
        return current().address_of(tensor) - span_of(tensor)[0]
    return tensor.untyped_storage().data_ptr()


@dataclass(frozen=True)
class ViewExtent:
    """The addresses from a view's first byte to just past its last one, and its storage's."""

    view: NamedView
    addresses: range
    storage: range
    is_earlier: bool = False  # The view is not this call's own, but C++ may have kept it.


def extents_of(views: Iterable[NamedView], *, are_earlier: bool = False) -> list[ViewExtent]:
    extents = []
    for view in views:
        tensor = view.tensor
        if not tensor.numel():
            continue
        base, (low, high) = storage_address(tensor), span_of(tensor)
        whole = range(base, base + tensor.untyped_storage().nbytes())
        extents.append(ViewExtent(view, range(base + low, base + high), whole, are_earlier))
    return extents


def holders_of(address: int, extents: list[ViewExtent]) -> list[ViewExtent]:
    """The views that a pointer belongs to, with the one that starts nearest to it first.

    A pointer that lies beside all views of a storage, such as one to a view's end, belongs to all.
    """
    holders = [extent for extent in extents if address in extent.addresses]
    if not holders:
        holders = [extent for extent in extents if address in extent.storage]
    if not holders:
        holders = [extent for extent in extents if address == extent.storage.stop]
    own = [extent for extent in holders if not extent.is_earlier]
    return sorted(own or holders, key=lambda extent: abs(address - extent.addresses.start))
