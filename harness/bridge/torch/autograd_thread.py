"""The context variables of the thread in which autograd runs the backward pass of a GPU.

That thread inherits none from the caller, and keeps those that are set in it. Triton's allocator is
such a variable. For CPU tensors autograd uses the caller's thread, so here it gets another context.
"""

import contextvars
import threading
from collections.abc import Callable
from typing import Any

import torch

from kernelgauge.bridge.torch.fake_cuda.patching import Patch

_cleanups = threading.local()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def at_end_of_backward(cleanup: Callable[[], None]) -> None:
    """Unlike autograd's own callbacks, `cleanup` also runs if the backward pass raises."""
    if passes := getattr(_cleanups, "of_passes", None):
        passes[-1].append(cleanup)


class _EngineWithOwnContext(torch._C._ImperativeEngine):
    """The backward of a `torch.compile` graph still sees the caller's context, as on a GPU.

    torch takes a copy for that before it calls the engine.
    """

    context = contextvars.Context()  # like the thread, it lasts as long as the process

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        cleanups: list[Callable[[], None]] = []
        _cleanups.of_passes = [*getattr(_cleanups, "of_passes", []), cleanups]
        try:
            return self._run_in_context(*args, **kwargs)
        finally:
            _cleanups.of_passes.pop()
            for cleanup in reversed(cleanups):
                cleanup()

    def _run_in_context(self, *args: Any, **kwargs: Any) -> Any:
        run = super().run_backward
        if is_in_backward() or not torch._C._is_multithreading_enabled():
            return run(*args, **kwargs)
        context = self.context.copy()  # two threads cannot be inside one context
        try:
            return context.run(run, *args, **kwargs)
        finally:
            self.context = context


def engine_patches() -> list[Patch]:
    return [(torch.autograd.Variable, "_execution_engine", _EngineWithOwnContext())]
