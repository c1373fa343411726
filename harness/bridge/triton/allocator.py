"""The scratch memory that a launch takes from the allocator of `triton.set_allocator`."""

import torch
from triton.runtime import _allocation

from kernelgauge.bridge.torch.autograd_thread import is_in_backward

_NO_ALLOCATOR = (
    "{kernel} makes a tensor descriptor in the backward pass, and no allocator was set there. On a "
    "GPU, autograd runs that pass in a thread of its own, which does not see a "
    "triton.set_allocator of the import or of the forward pass. Call it in backward, before the "
    "launch (under activation checkpointing, in the function that is recomputed)"
)


def allocate_scratch(kernel: str, size: int, alignment: int) -> None:
    """Call Triton's allocator as a launch does, which raises if this thread has none."""
    allocator = _allocation._allocator.get()
    is_unset = isinstance(allocator, _allocation.NullAllocator)
    if is_unset and is_in_backward() and torch._C._is_multithreading_enabled():
        raise RuntimeError(_NO_ALLOCATOR.format(kernel=kernel))
    allocator(size, alignment, 0)
