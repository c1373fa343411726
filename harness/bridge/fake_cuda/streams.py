"""Streams, events and graphs of the fake GPU. All work is done immediately, in order."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any, Self

from kernelgauge.bridge.launch_mode import CUDA, current
from kernelgauge.model.errors import Unsupported

_handles = itertools.count()


class Event:
    device = CUDA

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.cuda_event = next(_handles)
        self._recorded_at = 0.0

    def record(self, stream: Any = None) -> None:
        self._recorded_at = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        current().waits("Event.synchronize()")

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "Event") -> float:
        current().note("CUDA events timed the emulator, which says nothing of a kernel's speed.")
        return 1e3 * (end._recorded_at - self._recorded_at)


class Stream:
    device = CUDA
    device_index = 0

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self.priority = priority
        self.cuda_stream = self.stream_id = next(_handles)

    def __enter__(self) -> Self:
        _entered.append(_entered[-1])
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.pop()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        current().waits("Stream.synchronize()")

    def query(self) -> bool:
        return True

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


DEFAULT_STREAM = Stream()
_entered = [DEFAULT_STREAM]


def current_stream(device: Any = None) -> Stream:
    return _entered[-1]


def set_stream(stream: Stream) -> None:
    if stream is not DEFAULT_STREAM:
        current().note("Work on side streams ran in program order: waits were not checked.")
    _entered[-1] = stream


@contextlib.contextmanager
def on_stream(stream: Stream | None) -> Iterator[None]:
    with stream or contextlib.nullcontext():
        yield


class Graph:
    """Refuses `CUDAGraph` and `torch.cuda.graph`: a replay that did nothing could pass a test."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        current().fail(Unsupported("CUDA graphs are not emulated"))
