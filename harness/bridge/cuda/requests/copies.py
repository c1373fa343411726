"""cudaMemcpy and cudaMemset, within bounds.

They run as torch operators on views of the tensors' own types. So shadows follow them, graphs
capture them, and their streams are checked.
"""

import ctypes
from dataclasses import dataclass
from typing import Final

import numpy as np
import torch

from kernelgauge.bridge import memory
from kernelgauge.bridge.cuda.calls import ExtensionCall
from kernelgauge.bridge.cuda.requests.allocations import Allocations
from kernelgauge.bridge.cuda.requests.streams import StreamOrder
from kernelgauge.bridge.cuda.views import ViewExtent, extents_of
from kernelgauge.bridge.launch_mode import META, current
from kernelgauge.bridge.torch.fake_cuda import graphs
from kernelgauge.bridge.torch.fake_cuda.places import Place, put
from kernelgauge.engines.core.memory import Memory
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Kind
from kernelgauge.model.places import users_line

_TO_DEVICE: Final = (1, 3)  # These are values of cudaMemcpyKind.
_FROM_DEVICE: Final = (2, 3)


@dataclass(frozen=True)
class _PitchedBytes:
    """One side of a copy, in bytes."""

    address: int
    pitch: int
    width: int
    count: int

    @property
    def span(self) -> int:
        return (self.count - 1) * self.pitch + self.width

    def within(self, data: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.as_strided(data, (self.count, self.width), (self.pitch, 1))

    def on_the_host(self) -> np.ndarray:
        data = (ctypes.c_uint8 * self.span).from_address(self.address)
        return self.within(np.ctypeslib.as_array(data))


def _fault(kind: Kind, message: str, name: str = "") -> KernelFault:
    return KernelFault(kind, message, users_line(), argument=name)


def _require_in_bounds(what: str, rows: _PitchedBytes, holders: list[ViewExtent]) -> None:
    name = holders[0].view.name
    start = min(extent.addresses.start for extent in holders)
    stop = max(extent.addresses.stop for extent in holders)
    if rows.address < start:
        message = f"{what} {start - rows.address:,} bytes before the start of {name}"
        raise _fault(Kind.OUT_OF_BOUNDS, message, name)
    if rows.address + rows.span > stop:
        message = f"{what} {rows.address + rows.span - stop:,} bytes past the end of {name}"
        raise _fault(Kind.OUT_OF_BOUNDS, message, name)
    tensors = [extent.view.tensor for extent in holders]
    if tensors[0].is_meta or all(tensor.is_contiguous() for tensor in tensors):
        return
    buffer, views = memory.buffer_of(tensors[0].untyped_storage()), Memory(None)
    regions = [views.add(memory.view_of(name, tensor, buffer)) for tensor in tensors]
    allowed = regions[0].storage.allowed()[rows.address - buffer.address :]
    views.release()
    if not rows.within(allowed).all():
        message = f"{what} between the elements of {name}, which is not contiguous"
        raise _fault(Kind.OUT_OF_BOUNDS, message, name)


def _as_tensor(rows: _PitchedBytes, holder: ViewExtent) -> torch.Tensor:
    """The rows as floats of the holder's type, if they are whole ones, and else as bytes."""
    base, offset = holder.view.tensor, rows.address - holder.storage.start
    size = base.element_size()
    is_whole = not (offset % size or rows.width % size or rows.pitch % size)
    dtype = base.dtype if is_whole and base.is_floating_point() and size > 1 else torch.uint8
    size = dtype.itemsize
    with torch._C._DisableTorchDispatch():
        return torch.empty(0, dtype=dtype, device=base.device).set_(
            base.untyped_storage(),
            offset // size,
            (rows.count, rows.width // size),
            (rows.pitch // size, 1),
        )


def _bytes_in(source: torch.Tensor) -> np.ndarray:
    """The bytes of a tensor, for memory in which they can have no shadows."""
    if not current().has_values(source):
        raise Unsupported("cudaMemcpy needs values, which a dry run does not have")
    if graphs.is_capturing():
        raise Unsupported("a captured cudaMemcpy is emulated only between tensors of one type")
    widened = source.to(torch.float64, copy=True)  # An exact run gives the shadows here.
    with torch._C._DisableTorchDispatch():
        if not torch.equal(widened.nan_to_num(), source.double().nan_to_num()):
            raise Unsupported("cudaMemcpy takes its floats to memory that has no float64 form")
        return source.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()


def _write(target: torch.Tensor, data: np.ndarray) -> None:
    """`data` has the bytes of the target's elements, or of one element for all."""
    with torch._C._DisableTorchDispatch():
        source = torch.from_numpy(data.copy()).view(target.dtype).clone()
    target.copy_(put(source, Place.HOST))


class CopyRequests:
    def __init__(self, allocations: Allocations, order: StreamOrder) -> None:
        self._allocations, self._order = allocations, order

    def _tensor_for(
        self, call: ExtensionCall, what: str, rows: _PitchedBytes, must_be_on_gpu: bool
    ) -> torch.Tensor | None:
        """None for plain memory of the host, whose bounds are not known."""
        for extent in extents_of(call.freed):
            if rows.address in extent.storage:
                raise _fault(Kind.OUT_OF_BOUNDS, f"{what} {extent.view.name}, which has been freed")
        holders = self._allocations.holders_of(call, rows.address)
        if not holders:
            if must_be_on_gpu or not rows.address:
                message = f"{what} the address {rows.address:#x}, which is no memory of the GPU's"
                raise _fault(Kind.OUT_OF_BOUNDS, message)
            return None
        view = holders[0].view
        if must_be_on_gpu and not view.is_reachable:
            message = f"{what} {view.name} as the GPU's memory, but it is a CPU tensor"
            raise _fault(Kind.DEVICE, message, view.name)
        _require_in_bounds(what, rows, holders)
        return _as_tensor(rows, holders[0])

    def copy(
        self, call: ExtensionCall, to: int, to_pitch: int, start: int, pitch: int, *rest: int
    ) -> None:
        width, count, kind, stream, is_async = rest
        if not (width and count):
            return
        written = _PitchedBytes(to, to_pitch % 2**64, width % 2**64, count)
        read = _PitchedBytes(start, pitch % 2**64, width % 2**64, count)
        function = f"cudaMemcpy in {call.name}"
        target = self._tensor_for(call, f"{function} writes", written, kind in _TO_DEVICE)
        source = self._tensor_for(call, f"{function} reads", read, kind in _FROM_DEVICE)
        with self._order.on(call, stream) as on_stream:
            if target is not None and source is not None and target.dtype == source.dtype:
                target.copy_(source)
            elif target is not None and source is not None and not current().has_values(source):
                target.copy_(torch.empty(target.shape, dtype=target.dtype, device=META))
            elif target is not None:
                if graphs.is_capturing():
                    raise Unsupported("a captured cudaMemcpy from the host is not emulated")
                _write(target, read.on_the_host() if source is None else _bytes_in(source))
            else:
                written.on_the_host()[...] = (
                    read.on_the_host() if source is None else _bytes_in(source)
                )
            # Even an asynchronous copy waits, if it goes to memory that is not pinned.
            if not is_async or target is None:
                on_stream.synchronize()

    def fill(
        self,
        call: ExtensionCall,
        to: int,
        pitch: int,
        byte: int,
        width: int,
        count: int,
        stream: int,
    ) -> None:
        if not (width and count):
            return
        rows = _PitchedBytes(to, pitch % 2**64, width % 2**64, count)
        target = self._tensor_for(call, f"cudaMemset in {call.name} writes", rows, True)
        assert target is not None
        with self._order.on(call, stream):
            if byte == 0 or target.dtype == torch.uint8:
                target.fill_(byte)
            else:
                _write(target, np.full(target.element_size(), byte, np.uint8))
