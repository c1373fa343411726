"""The work that a CUDA graph has captured.

Work runs as it is captured, for the sake of its results' shapes, and is then undone. A graph keeps
alive what was allocated meanwhile. Of all other memory it knows only the address.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelgauge.bridge.memory import bytes_of, storage_of
from kernelgauge.bridge.torch.fake_cuda.places import place_of
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind, SourceLine


@dataclass(frozen=True)
class _Address:
    storage: "weakref.ref[torch.UntypedStorage]"
    start: int
    dtype: torch.dtype
    layout: tuple[Any, ...]  # offset, shape and strides


@dataclass(frozen=True)
class _Node:
    name: str
    source: SourceLine | None
    run: Callable[..., Any]
    arguments: Any  # args and kwargs, with an `_Address` for each tensor
    results: list[Any]  # likewise

    def _tensor(self, address: _Address) -> torch.Tensor:
        storage = address.storage()
        if storage is None or storage.data_ptr() != address.start:
            message = (
                f"in the replay of a CUDA graph, {self.name} uses memory that was freed after the "
                "capture. Keep every buffer alive that a captured call has used"
            )
            raise KernelFault(Kind.OUT_OF_BOUNDS, message, self.source)
        return torch.empty(0, dtype=address.dtype).set_(storage, *address.layout)

    def replay(self) -> None:
        args, kwargs = tree_map_only(_Address, self._tensor, self.arguments)
        results = tree_leaves(self.run(*args, **kwargs))
        for address, result in zip(self.results, results, strict=False):
            if isinstance(address, _Address) and storage_of(result) is not address.storage():
                self._tensor(address).copy_(result)


def _address(tensor: torch.Tensor) -> _Address | torch.Tensor:
    storage = storage_of(tensor)
    if storage is None:
        return tensor
    if place_of(tensor).is_host and not tensor.dim():  # passed by value
        return tensor.clone()
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return _Address(weakref.ref(storage), storage.data_ptr(), tensor.dtype, layout)


class Recording:
    def __init__(self) -> None:
        self._nodes: list[_Node] = []
        self._pool: set[torch.UntypedStorage] = set()
        self._kept: set[torch.UntypedStorage] = set()
        self._before: weakref.WeakKeyDictionary[torch.UntypedStorage, np.ndarray]
        self._before = weakref.WeakKeyDictionary()

    def allocated(self, storages: Iterable[torch.UntypedStorage]) -> None:
        self._pool.update(storages)

    def keep(self, storages: Iterable[torch.UntypedStorage]) -> None:
        self._kept.update(storages)

    def will_write(self, storages: Iterable[torch.UntypedStorage]) -> None:
        for storage in storages:
            if storage not in self._pool and storage not in self._before:
                self._before[storage] = bytes_of(storage).copy()

    def add(
        self,
        name: str,
        source: SourceLine | None,
        run: Callable[..., Any],
        arguments: Any,
        results: Any = (),
    ) -> None:
        arguments, results = tree_map_only(torch.Tensor, _address, (arguments, results))
        self._nodes.append(_Node(name, source, run, arguments, tree_leaves(results)))

    def undo(self) -> None:
        for storage, values in self._before.items():
            bytes_of(storage)[: len(values)] = values
        self._before.clear()

    def replay(self) -> None:
        with torch.no_grad(), torch._C._DisableAutocast():
            for node in self._nodes:
                node.replay()
