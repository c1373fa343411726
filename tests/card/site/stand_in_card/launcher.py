"""What Triton's launcher and the CUDA driver do around a kernel."""

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from triton import knobs
from triton.compiler.compiler import LazyDict
from triton.runtime import _allocation

from stand_in_card import graphs
from stand_in_card.emulation import DeviceFault, EmulatedKernel, Heap, KernelCode
from stand_in_card.library import card

_PINNED = -1  # in place of a device
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_DESCRIPTOR_BYTES = 128


class CardKernel(EmulatedKernel):
    """What a launch returns. Libraries keep it, to launch without binding again."""

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        def launch_again(*args: Any, stream: Any = None) -> None:
            launch(self.source, args, self.options, grid, warmup=False)

        return launch_again


def _heap(device: int) -> Heap:
    base, extent = card.heap_base(device), card.heap_extent(device)
    return Heap(base, np.frombuffer((ctypes.c_uint8 * extent).from_address(base), np.uint8))


def _holds(device: int, address: int) -> bool:
    return 0 <= address - card.heap_base(device) < card.heap_extent(device)


def _address_of(name: str, tensor: Any) -> int:
    """As in Triton, memory of any card passes here, and so does pinned memory."""
    address = tensor.data_ptr()
    on_card = getattr(getattr(tensor, "base", tensor), "is_cuda", False)
    if address == 0 or on_card or any(_holds(at, address) for at in range(_PINNED, card.count())):
        return address
    raise ValueError(f"Pointer argument (at {name}) cannot be accessed from Triton (cpu tensor?)")


def _execute(code: KernelCode, grid: Sequence[int], arguments: list[Any]) -> None:
    """A kernel reaches the current device's memory and pinned memory, and nothing else."""
    try:
        card.spend(code.run(grid, arguments, [_heap(card.current_device()), _heap(_PINNED)]))
    except DeviceFault as fault:
        if fault.printed:
            print(fault.printed, file=sys.stderr)
        card.end_context(fault.code)


def _metadata(kernel: CardKernel, grid: Sequence[int], stream: int) -> LazyDict:
    metadata = LazyDict({"name": kernel.name, "function": kernel.function, "stream": stream})
    if kernel.source.launch_metadata is not None:
        metadata.add(kernel.source.launch_metadata, (grid, kernel.metadata, kernel.named))
    return metadata


def _enqueue(kernel: CardKernel, grid: Sequence[int]) -> None:
    arguments = kernel.flatten(_address_of)
    if min(grid) == 0:
        return
    if code := card.sticky_error():
        raise RuntimeError(f"Triton Error [CUDA]: {card.describe(code).decode()}")
    if not all(0 < size <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=True)):
        raise RuntimeError("Triton Error [CUDA]: invalid argument")
    if card.is_capturing():
        graphs.capture(partial(_execute, kernel.code, grid, arguments))
    else:
        _execute(kernel.code, grid, arguments)


def launch(function: Any, args: Any, kwargs: dict[str, Any], grid: Any, warmup: bool) -> CardKernel:
    stream = card.current_stream(torch.cuda.current_device())
    kernel = CardKernel(function, args, kwargs, warmup)
    if warmup:
        return kernel
    grid = kernel.resolve_grid(grid)
    metadata = _metadata(kernel, grid, stream)
    scratch = None
    if kernel.descriptors_made > 0:
        size = math.prod(grid) * kernel.descriptors_made * _DESCRIPTOR_BYTES
        scratch = _allocation._allocator.get()(size, _DESCRIPTOR_BYTES, stream)
    if knobs.runtime.launch_enter_hook is not None:
        knobs.runtime.launch_enter_hook(metadata)
    if scratch is not None:
        _address_of("the scratch buffer", scratch)
    _enqueue(kernel, grid)
    if knobs.runtime.launch_exit_hook is not None:
        knobs.runtime.launch_exit_hook(metadata)
    return kernel
