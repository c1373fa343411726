"""Requests to allocate and free. Each allocation is a tensor of bytes, made as any other is."""

import ctypes
from typing import Final

import numpy as np
import torch

from kernelgauge.bridge import memory
from kernelgauge.bridge.cuda.calls import ExtensionCall
from kernelgauge.bridge.cuda.requests.card import INVALID_VALUE, SUCCESS
from kernelgauge.bridge.cuda.views import (
    NamedView,
    ViewExtent,
    extents_of,
    holders_of,
    storage_address,
)
from kernelgauge.bridge.launch_mode import CPU, STACK, current
from kernelgauge.bridge.torch.fake_cuda.placement import ordinal_of, settle
from kernelgauge.bridge.torch.fake_cuda.places import ON_GPUS, Place, place_of
from kernelgauge.bridge.torch.fake_cuda.streams import host_waits
from kernelgauge.model.errors import Unsupported

_UNREGISTERED, _PINNED, _ON_DEVICE = 0, 1, 2  # These are values of cudaMemoryType.
_FOUND_BY_ADDRESS: Final = "a tensor of an earlier call"


class Allocations:
    """The memory that extensions hold by its address. It outlasts their calls."""

    def __init__(self) -> None:
        self.live: dict[int, NamedView] = {}
        self.variables: dict[int, NamedView] = {}

    def add_variable(self, name: str, data: np.ndarray) -> int:
        address = data.ctypes.data
        if address not in self.variables:
            with torch._C._DisableTorchDispatch():
                tensor = torch.from_numpy(data)
            self.variables[address] = NamedView(f"the variable {name}", tensor, True)
        return address

    def extents_in(self, call: ExtensionCall) -> list[ViewExtent]:
        devices = (CPU, current().device)
        earlier = [
            view
            for view in (*call.kept_views, *self.live.values())
            if view.tensor.device in devices
        ]
        return [*extents_of(call.views), *extents_of(earlier, are_earlier=True)]

    def holders_of(self, call: ExtensionCall, address: int) -> list[ViewExtent]:
        """The views that hold an address. There are none if it is plain memory of the host."""
        extents = [*self.extents_in(call), *extents_of(self.variables.values())]
        if holders := [
            extent for extent in holders_of(address, extents) if address in extent.storage
        ]:
            return holders
        if (storage := memory.exposed_storage_at(address)) is None:
            return []
        with torch._C._DisableTorchDispatch():
            tensor = memory.elements_of(storage, torch.uint8)
        return extents_of([NamedView(_FOUND_BY_ADDRESS, tensor, not place_of(tensor).is_host)])


class AllocationRequests:
    def __init__(self, allocations: Allocations) -> None:
        self._allocations = allocations

    def allocate(self, call: ExtensionCall, function: int, size: int, host_has_access: int) -> int:
        """Return the address, or 0 if the card has no room."""
        mode = current()
        if not 0 < size <= mode.gpu.memory:
            return 0
        if host_has_access:
            tensor = settle(torch.empty(size, dtype=torch.uint8, device=CPU), Place.PINNED)
        else:
            options = {"dtype": torch.uint8, "device": mode.device}
            tensor = settle(mode.allocate(torch.empty, (size,), options), ON_GPUS[ordinal_of(None)])
        mode.left_unwritten(tensor)
        name = f"the {size:,} bytes from {ctypes.string_at(function).decode()}"
        call.admit(tensor, not host_has_access, name)
        self._allocations.live[storage_address(tensor)] = call.views[-1]
        return storage_address(tensor)

    def free(self, call: ExtensionCall, address: int, waits: int) -> int:
        if waits and STACK:
            host_waits("cudaFree()", everything=True)
        view = self._allocations.live.pop(address, None)
        if view is None:
            return INVALID_VALUE if address else SUCCESS
        call.views = [other for other in call.views if other is not view]
        call.freed.append(view)
        return SUCCESS

    def classify_pointer(self, call: ExtensionCall, address: int) -> int:
        holders = self._allocations.holders_of(call, address)
        if not (holders and holders[0].view.is_reachable):
            return _UNREGISTERED
        return _ON_DEVICE if holders[0].view.is_on_gpu else _PINNED

    def view_allocation(
        self,
        call: ExtensionCall,
        cpp_object: int,
        address: int,
        dimensions: int,
        sizes: int,
        strides: int,
        takes_ownership: int,
    ) -> None:
        """Make an empty tensor the view that `from_blob` is asked for."""
        tensor, holders = call.tensor_at(cpp_object), self._allocations.holders_of(call, address)
        if not holders:
            raise Unsupported("it calls from_blob on memory that is no allocation of the GPU's")
        numbers = ctypes.c_int64 * dimensions
        shape = numbers.from_address(sizes)[:] if dimensions else []
        with torch._C._DisableTorchDispatch():
            dense = torch.empty(shape, device="meta").stride()
            steps = numbers.from_address(strides)[:] if strides else dense
            offset, rest = divmod(address - holders[0].storage.start, tensor.element_size())
            last = offset + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
            if rest or (last + 1) * tensor.element_size() > len(holders[0].storage):
                raise Unsupported(
                    f"its from_blob does not fit the elements of {holders[0].view.name}"
                )
            base = holders[0].view.tensor
            tensor.data = torch.empty(0, dtype=tensor.dtype, device=base.device).set_(
                base.untyped_storage(), offset, shape, steps
            )
        if takes_ownership:
            self._allocations.live.pop(address, None)
