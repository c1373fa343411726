"""Show tensors to an extension as a GPU's: they say so, and the host cannot touch their memory."""

import mmap
from array import array
from typing import Final

import torch

from kernelgauge.bridge import memory
from kernelgauge.bridge.cuda import stand_in
from kernelgauge.bridge.cuda.views import storage_address
from kernelgauge.bridge.torch.fake_cuda.placement import on_host
from kernelgauge.bridge.torch.guard_bands import LEAST_BAND_BYTES

_WORDS_OF_A_LABEL: Final = 3  # as `Label` in native/torch/labels.h
# Closing a storage takes two system calls for each operator and launch, so this many are watched.
_MOST_CLOSED: Final = 32


def is_labelled(tensor: torch.Tensor) -> bool:
    storage = memory.storage_of(tensor) if tensor.is_cuda else None
    return storage is not None and storage.device.type != "cuda"


def remove_label(tensor: torch.Tensor) -> None:
    label = array("q", [tensor._cdata, 0, 0])
    stand_in.library().kernelgauge_remove_labels(label.buffer_info()[0], 1)


def _pages_of(storage: torch.UntypedStorage) -> range:
    """The whole pages that hold nothing but this storage and its guard bands."""
    start, end, page = storage.data_ptr(), storage.data_ptr() + storage.nbytes(), mmap.PAGESIZE
    if memory.is_padded(storage) and page <= LEAST_BAND_BYTES:
        return range(start - start % page, end + -end % page)
    return range(start + -start % page, end - end % page)


class Labels:
    """The GPU's tensors in one call of an extension. They are added while the labels are off."""

    def __init__(self) -> None:
        self.tensors: dict[int, torch.Tensor] = {}  # by the address of the C++ object
        self._table = array("q")
        self._watched: list[torch.UntypedStorage] = []

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return tensor._cdata in self.tensors

    def add(self, tensor: torch.Tensor, device_index: int) -> None:
        """Adding a tensor again brings its label up to date with its storage."""
        made_up_address = storage_address(tensor) if tensor.is_meta else 0
        if made_up_address or tensor not in self:
            self._table.extend([tensor._cdata, device_index, made_up_address])
        self.tensors[tensor._cdata] = tensor
        storage = tensor.untyped_storage()
        # Under `kg.emulate`, a tensor that was made with no device only passes for a GPU's.
        if tensor.is_cpu and len(self._watched) < _MOST_CLOSED and not on_host(tensor):
            if storage not in self._watched:
                self._watched.append(storage)

    def put_on(self) -> None:
        library, pages = stand_in.library(), array("q")
        for storage in self._watched:
            if addresses := _pages_of(storage):
                pages.extend([addresses.start, addresses.stop])
        address, words = self._table.buffer_info()
        library.kernelgauge_put_labels(address, words // _WORDS_OF_A_LABEL)
        library.kernelgauge_start_intercepting()
        library.kernelgauge_close_pages(pages.buffer_info()[0], len(pages) // 2)

    def take_off(self) -> torch.UntypedStorage | None:
        """Return the storage that the host has touched since the labels were put on, if any."""
        library = stand_in.library()
        touched = library.kernelgauge_open_pages()
        library.kernelgauge_stop_intercepting()
        address, words = self._table.buffer_info()
        library.kernelgauge_remove_labels(address, words // _WORDS_OF_A_LABEL)
        if touched is None:
            return None
        return next(storage for storage in self._watched if touched in _pages_of(storage))
