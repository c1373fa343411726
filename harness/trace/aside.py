"""Do our own work in the middle of a user's run, so that the run cannot tell."""

import contextlib
import contextvars
import functools
import os
import queue
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")


def _torch_generators() -> list[torch.Generator]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_gpus]


def random_state() -> list[Any]:
    """That of Python, NumPy and torch, in a form that can be compared."""
    with torch._C._DisableTorchDispatch():
        of_torch = [each.get_state().numpy().tobytes() for each in _torch_generators()]
    _, keys, *of_numpy = np.random.get_state()
    return [random.getstate(), np.asarray(keys).tobytes(), of_numpy, of_torch]


@contextlib.contextmanager
def random_state_restored() -> Iterator[None]:
    of_python, of_numpy = random.getstate(), np.random.get_state()
    of_torch = [(generator, generator.get_state()) for generator in _torch_generators()]
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        for generator, state in of_torch:
            generator.set_state(state)


class _AsideThread(threading.Thread):
    """Torch keeps its modes by thread, so this one has none of the run's.

    Among them are autocast, `no_grad`, dispatch modes, Dynamo, and the hooks for saved tensors by
    which a checkpoint would take our graph for a part of its own. One thread does all the work,
    since libraries keep memory for each thread that has used them.
    """

    def __init__(self) -> None:
        super().__init__(name="kernelgauge trace", daemon=True)
        self.jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()

    def run(self) -> None:
        while True:
            _fulfil(*self.jobs.get())


def _fulfil(work: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


@functools.cache
def _thread_of(process: int) -> _AsideThread:
    """A fork inherits no thread, and so gets its own."""
    thread = _AsideThread()
    thread.start()
    return thread


def _apart_from_the_run(work: Callable[[], T], card: int | None) -> T:
    if card is not None:
        torch.cuda.set_device(card)
        torch.cuda.synchronize()  # The run may have used any stream.
    # Autograd's own thread for the GPU may be the one that is waiting for us.
    with random_state_restored(), torch.autograd.set_multithreading_enabled(False):
        return work()


def is_aside() -> bool:
    return isinstance(threading.current_thread(), _AsideThread)


def run_aside(work: Callable[[], T]) -> T:
    """Return or raise what `work` does."""
    card = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    context, future = contextvars.copy_context(), Future[T]()  # The context has Triton's allocator.
    _thread_of(os.getpid()).jobs.put((lambda: context.run(_apart_from_the_run, work, card), future))
    try:
        return future.result()
    except KeyboardInterrupt:  # The run's handlers must not meet our launch modes.
        future.exception()
        raise
