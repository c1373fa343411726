"""The context variables of the thread in which autograd runs the backward pass of a GPU.

That thread inherits none from the caller, and keeps those that are set in it. Triton's allocator is
such a variable. For CPU tensors autograd uses the caller's thread, so here it gets another context.
"""

import contextvars
from typing import Any

import torch
from triton.runtime import _allocation

from kernelgauge.bridge.torch.fake_cuda.patching import Patch

_NO_ALLOCATOR = (
    "{kernel} makes a tensor descriptor in the backward pass, and no allocator was set there. On a "
    "GPU, autograd runs that pass in a thread of its own, which does not see a "
    "triton.set_allocator of the import or of the forward pass. Call it in backward, before the "
    "launch (under activation checkpointing, in the function that is recomputed)"
)


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class _EngineWithOwnContext(torch._C._ImperativeEngine):
    """The backward of a `torch.compile` graph still sees the caller's context, as on a GPU.

    torch takes a copy for that before it calls the engine.
    """

    context = contextvars.Context()  # like the thread, it lasts as long as the process

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        run = super().run_backward
        if _is_in_backward() or not torch._C._is_multithreading_enabled():
            return run(*args, **kwargs)
        context = self.context.copy()  # two threads cannot be inside one context
        try:
            return context.run(run, *args, **kwargs)
        finally:
            self.context = context


def engine_patches() -> list[Patch]:
    return [(torch.autograd.Variable, "_execution_engine", _EngineWithOwnContext())]


def allocate_scratch(kernel: str, size: int, alignment: int) -> None:
    """Call Triton's allocator as a launch does, which raises if this thread has none."""
    allocator = _allocation._allocator.get()
    is_unset = isinstance(allocator, _allocation.NullAllocator)
    if is_unset and _is_in_backward() and torch._C._is_multithreading_enabled():
        raise RuntimeError(_NO_ALLOCATOR.format(kernel=kernel))
    allocator(size, alignment, 0)
