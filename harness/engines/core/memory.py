"""The memory that a launch may touch: storages, and the views of them that it was given."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Final

import numpy as np

from kernelgauge.engines.core.addresses import Address, retype
from kernelgauge.engines.core.numerics import UNSIGNED
from kernelgauge.engines.core.records import UNWRITTEN, Buffer, Pointer, Resolver
from kernelgauge.model.errors import Unsupported

NOWHERE: Final = 0
"""The region of a pointer into no tensor. Its offsets are whole addresses."""

_SCAN_ELEMENTS: Final = 1 << 20  # a bound on the temporary array of a scan


def unwritten_pattern(size: int) -> int:
    return int.from_bytes(UNWRITTEN.to_bytes(2) * (size // 2))


@dataclass(slots=True, eq=False)
class Storage:
    buffer: Buffer
    regions: list[Region] = field(default_factory=list)
    written: bool = False  # whether the kernel may store to it
    signals: bool = False  # whether programs may wait on it
    parameters: frozenset[int] = frozenset()  # the positions of those that point into it
    _allowed: np.ndarray | None = None
    _shadow: tuple[np.dtype, np.ndarray] | None = None

    @property
    def data(self) -> np.ndarray:
        if self.buffer.data is None:
            raise ValueError("a buffer without data can be surveyed, but not launched on")
        return self.buffer.data

    def shadow(self, dtype: np.dtype) -> np.ndarray:
        if self._shadow is None:
            assert self.buffer.shadow is not None
            self._shadow = dtype, self.buffer.shadow(dtype)
        if self._shadow[0] != dtype:
            raise Unsupported("it keeps floats of several types in one buffer")
        return self._shadow[1]

    def add(self, region: Region) -> None:
        self.regions.append(region)
        self._allowed = None

    def allowed(self) -> np.ndarray:
        """0xFF for each byte that belongs to one of the views, and 0 for the rest."""
        if self._allowed is None:
            self._allowed = np.zeros(self.buffer.nbytes, np.uint8)
            for region in self.regions:
                region.view_of(self._allowed)[...] = 0xFF
        return self._allowed


@dataclass(slots=True, eq=False)
class Region:
    """The elements of one argument."""

    name: str
    pointer: Pointer
    storage: Storage
    index: int
    low: int  # the offset of its first element in the storage, in bytes
    high: int  # the offset just past its last element
    dense: bool  # whether every byte between belongs to it
    _stale: dict[int, bool] = field(default_factory=dict)

    def element(self, byte: int) -> int:
        """The offset from the argument's pointer, as the kernel's author would count it."""
        return (int(byte) - self.low) // self.pointer.itemsize

    def view_of(self, data: np.ndarray) -> np.ndarray:
        """The region's bytes, in an array that is laid out like its storage."""
        pointer = self.pointer
        if self.low == self.high:
            return data[:0]
        strides = (*(stride * pointer.itemsize for stride in pointer.strides), 1)
        return np.ndarray((*pointer.shape, pointer.itemsize), np.uint8, data, self.low, strides)

    def may_be_unwritten(self, size: int) -> bool:
        """Whether an access of `size` bytes an element could meet one that nobody wrote."""
        if not self.storage.buffer.fresh:
            return False
        if size not in self._stale:
            regions = self.storage.regions
            low, high = (
                min(region.low for region in regions),
                max(region.high for region in regions),
            )
            words = as_elements(self.storage.data, UNSIGNED[size])[low // size : high // size]
            pattern = unwritten_pattern(size)
            self._stale[size] = any(
                np.count_nonzero(words[at : at + _SCAN_ELEMENTS] == pattern)
                for at in range(0, len(words), _SCAN_ELEMENTS)
            )
        return self._stale[size]


def as_elements(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.ndarray(data.nbytes // dtype.itemsize, dtype, data)


@lru_cache(maxsize=1024)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, bool]:
    """The elements that a view spans, and whether it holds them all."""
    if 0 in shape:
        return 0, True
    span, dense = 1, True
    for stride, length in sorted(zip(strides, shape, strict=True)):
        dense = dense and (length == 1 or stride <= span)
        span += stride * (length - 1)
    return span, dense


class Memory:
    def __init__(self, resolve: Resolver | None) -> None:
        self._resolve = resolve
        self._storages: dict[tuple[int, int], Storage] = {}
        self._resolved: dict[tuple[object, ...], Region] = {}
        self.regions: list[Region] = []
        self.stray_writes = False  # whether the kernel stores through pointers made from integers
        self.stray_signals = False
        self.add(_NULL)

    def add(self, pointer: Pointer) -> Region:
        buffer = pointer.buffer
        storage = self._storages.get((buffer.address, buffer.nbytes))
        if storage is None:
            storage = Storage(buffer, [], self.stray_writes, self.stray_signals)
            self._storages[buffer.address, buffer.nbytes] = storage
        span, dense = _extent(pointer.shape, pointer.strides)
        high = min(pointer.offset + span * pointer.itemsize, max(buffer.nbytes, pointer.offset))
        region = Region(
            pointer.name, pointer, storage, len(self.regions), pointer.offset, high, dense
        )
        storage.add(region)
        self.regions.append(region)
        return region

    def release(self) -> None:
        """Break the cycles, so that tensors do not wait for the garbage collector."""
        for storage in self._storages.values():
            storage.regions = []

    def _holder(self, address: int) -> Region:
        found = self._resolve(address) if self._resolve and address else None
        if found is None:
            buffers = (storage.buffer for storage in self._storages.values())
            found = next(
                (buffer for buffer in buffers if 0 <= address - buffer.address < buffer.nbytes),
                None,
            )
        if found is None:
            return self.regions[NOWHERE]
        return self.add_resolved(found)

    def add_resolved(self, found: Buffer | Pointer) -> Region:
        """The region of what a resolver found. It is added only once."""
        if isinstance(found, Buffer):
            found = Pointer("(bytes behind a pointer table)", found, 0, (found.nbytes,), (1,), 1)
        key = (found.buffer.address, found.offset, found.shape, found.strides, found.itemsize)
        if key not in self._resolved:
            self._resolved[key] = self.add(found)
        return self._resolved[key]

    def pointers_at(self, addresses: np.ndarray, size: int) -> Address:
        """Pointers to elements of `size` bytes, each tied to the tensor that holds its address."""
        ordered = np.sort(addresses, None)
        origins, bases = np.empty_like(ordered), np.empty_like(ordered)
        at = 0
        while at < len(ordered):
            region = self._holder(address := ordered.item(at))
            base = region.storage.buffer.address
            last = address if region.index == NOWHERE else max(address, base + region.high - 1)
            end = int(ordered.searchsorted(last, "right"))
            origins[at:end], bases[at:end] = region.index, base
            at = end
        inverse = ordered.searchsorted(addresses)
        origin = int(origins[0]) if (origins == origins[0]).all() else origins[inverse]
        return retype(Address(origin, addresses - bases[inverse], 1), size)

    def addresses_of(self, address: Address) -> np.ndarray:
        bases = np.array([region.storage.buffer.address for region in self.regions], np.int64)
        return bases[address.origin] + address.expanded(1).offset


_NULL: Final = Pointer("(no tensor)", Buffer(0, 0, np.empty(0, np.uint8), False), 0, (0,), (1,), 1)
