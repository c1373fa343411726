"""Tensors as the emulator sees them: buffers, addresses and memory that nobody wrote."""

import bisect
import gc
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from weakref import WeakSet

import numpy as np
import torch

from kernelgauge.engines.core.records import UNWRITTEN, Buffer, Pointer
from kernelgauge.model.op import dtype_name

BufferMaker = Callable[[torch.UntypedStorage], Buffer]

SAME_WIDTH_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_TRACKED_INTEGERS = (torch.int32, torch.int64, torch.uint32, torch.uint64)

_marked: WeakSet[torch.UntypedStorage] = WeakSet()  # filled with UNWRITTEN when they were made
_padded: WeakSet[torch.UntypedStorage] = WeakSet()  # they lie between guard bands
_exposed: WeakSet[torch.UntypedStorage] = WeakSet()  # their address may be in a pointer table


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """A tensor's storage, or None for a fake, sparse, batched or distributed tensor."""
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if plain and torch._C._has_storage(tensor):
        if not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return tensor.untyped_storage()
    return None


def bytes_of(storage: torch.UntypedStorage) -> np.ndarray:
    """A writable view of a CPU storage. `Tensor.numpy` would make it unresizable for good."""
    if not storage.nbytes():
        return np.empty(0, np.uint8)
    layout = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False)}
    return np.asarray(SimpleNamespace(__array_interface__=layout, keeps_alive=storage))


def elements_of(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    """A flat view of a whole storage."""
    count = storage.nbytes() // dtype.itemsize
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, (count,), (1,))


def span_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage that a view lies between."""
    first, width = int(tensor.storage_offset()), tensor.element_size()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    count = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return first * width, (first + count) * width


def copy_to_host(
    storage: torch.UntypedStorage, low: int = 0, high: int | None = None
) -> torch.UntypedStorage:
    """Copy these bytes. What nobody wrote counts as unwritten in the copy too."""
    copy = elements_of(storage, torch.uint8)[low:high].to("cpu", copy=True).untyped_storage()
    if storage in _marked:
        _marked.add(copy)
    return copy


def mark_unwritten(tensor: torch.Tensor) -> None:
    storage = storage_of(tensor)
    if storage is None or tensor.is_meta or tensor.is_quantized:
        return
    # A bool must be 0 or 1. True is more likely to expose a bug, since code that forgets to
    # initialise memory usually relies on zeros.
    word = 0x0101 if tensor.dtype == torch.bool else UNWRITTEN
    words, odd = divmod(storage.nbytes(), 2)
    if tensor.is_cpu:
        data = bytes_of(storage)
        data[: 2 * words].view(np.uint16).fill(word)
        if odd:
            data[-1] = word & 0xFF
    else:
        with torch._C._DisableTorchDispatch():
            elements_of(storage, torch.int16).fill_(word)
    _marked.add(storage)


def mark_padded(storage: torch.UntypedStorage) -> None:
    _padded.add(storage)


def is_padded(storage: torch.UntypedStorage) -> bool:
    return storage in _padded


def unwritten(tensor: torch.Tensor) -> torch.Tensor | None:
    """A mask of the elements that nobody wrote, or None if there are none or it cannot be told."""
    if tensor.layout != torch.strided or tensor.is_meta:
        return None
    if tensor.is_complex():
        parts = unwritten(torch.view_as_real(tensor.detach().resolve_conj()))
        return None if parts is None else parts.any(-1)
    width = tensor.element_size()
    if width == 1 or not (tensor.is_floating_point() or tensor.dtype in _TRACKED_INTEGERS):
        return None
    pattern = int.from_bytes(UNWRITTEN.to_bytes(2, "little") * (width // 2), "little")
    mask = tensor.detach().resolve_neg().view(SAME_WIDTH_INTEGER[width]) == pattern
    return mask if mask.any() else None


def track_unwritten(tensor: torch.Tensor) -> None:
    """Let the emulator see the unwritten elements of a tensor that is a copy of another."""
    if (storage := storage_of(tensor)) is not None and unwritten(tensor) is not None:
        _marked.add(storage)


def buffer_of(storage: torch.UntypedStorage) -> Buffer:
    return Buffer(storage.data_ptr(), storage.nbytes(), bytes_of(storage), storage in _marked)


def view_of(name: str, tensor: torch.Tensor, buffer: Buffer) -> Pointer:
    width = tensor.element_size()
    offset = int(tensor.storage_offset()) * width
    shape, dtype = tuple(tensor.shape), dtype_name(tensor.dtype)
    return Pointer(name, buffer, offset, shape, tensor.stride(), width, dtype)


def expose(tensor: torch.Tensor) -> None:
    storage = storage_of(tensor)
    if storage is not None and tensor.is_cpu:
        _exposed.add(storage)


def exposed_storage_at(address: int) -> torch.UntypedStorage | None:
    holders = (each for each in _exposed if 0 <= address - each.data_ptr() < each.nbytes())
    return next(holders, None)


class AddressResolver:
    """Finds, for one launch, the live allocation that holds an address from a pointer table."""

    def __init__(self, make_buffer: BufferMaker = buffer_of) -> None:
        self._make_buffer = make_buffer
        self._starts: list[int] = []
        self._storages: list[torch.UntypedStorage] = []
        self._buffers: dict[int, Buffer] = {}
        # The last source is searched first. Walking the heap is slow, and is needed only for
        # addresses that were taken outside any launch mode.
        self._sources = [_live_storages, lambda: _exposed]

    def __call__(self, address: int) -> Buffer | None:
        while (storage := self._holder(address)) is None and self._sources:
            found = (storage for storage in self._sources.pop()() if storage.nbytes())
            self._storages = sorted(found, key=torch.UntypedStorage.data_ptr)
            self._starts = [storage.data_ptr() for storage in self._storages]
        if storage is None:
            return None
        _exposed.add(storage)
        if storage.data_ptr() not in self._buffers:
            self._buffers[storage.data_ptr()] = self._make_buffer(storage)
        return self._buffers[storage.data_ptr()]

    def _holder(self, address: int) -> torch.UntypedStorage | None:
        at = bisect.bisect_right(self._starts, address) - 1
        if at >= 0 and address < self._starts[at] + self._storages[at].nbytes():
            return self._storages[at]
        return None


def _live_storages() -> Iterable[torch.UntypedStorage]:
    tensors = (item for item in gc.get_objects() if issubclass(type(item), torch.Tensor))
    storages = (storage_of(tensor) for tensor in tensors)
    return {s for s in storages if s is not None and s.device.type == "cpu"} | set(_exposed)
