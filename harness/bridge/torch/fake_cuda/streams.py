"""Streams and events of the fake GPU. All work is done at once, and the waits are only checked."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any, Self

from kernelgauge.bridge.launch_mode import CUDA, current
from kernelgauge.bridge.torch.fake_cuda.runtime import current_runtime
from kernelgauge.bridge.torch.fake_cuda.timeline import Clock, Timeline

# CUDA takes the handles 1 and 2 for its legacy and its per-thread default stream.
_handles = itertools.chain([0], itertools.count(3))


def host_waits(what: str, until: Clock | None = None, *, everything: bool = False) -> None:
    """The user's code is about to wait for the GPU: by default, for the current stream."""
    current().waits(what)
    if runtime := current_runtime():
        runtime.host_waits(what, until, everything=everything)


class Event:
    device = CUDA

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.cuda_event = next(_handles)
        self._recorded_at = 0.0
        self._timeline: Timeline | None = None
        self._clock: Clock = {}

    def record(self, stream: Any = None) -> None:
        self._recorded_at = time.perf_counter()
        if runtime := current_runtime():
            self._timeline = runtime.streams()
            self._clock = self._timeline.now((stream or current_stream()).stream_id)

    def _reached(self) -> Clock:
        """The clock at which the event was recorded, unless that was in an earlier call."""
        runtime = current_runtime()
        return self._clock if runtime and runtime.timeline is self._timeline else {}

    def wait(self, stream: Any = None) -> None:
        if runtime := current_runtime():
            runtime.streams().wait((stream or current_stream()).stream_id, self._reached())

    def synchronize(self) -> None:
        host_waits("Event.synchronize()", self._reached())

    def query(self) -> bool:
        """Emulated work is always done. The caller may rely on that, so this counts as a wait."""
        if runtime := current_runtime():
            runtime.host_waits("query()", self._reached())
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
        set_stream(_entered[-1])

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        runtime = current_runtime()
        timeline = runtime and runtime.timeline
        host_waits("Stream.synchronize()", timeline.now(self.stream_id) if timeline else None)

    def query(self) -> bool:
        return self.record_event().query()

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


DEFAULT_STREAM = Stream()
_entered = [DEFAULT_STREAM]


def current_stream(device: Any = None) -> Stream:
    return _entered[-1]


def set_stream(stream: Stream) -> None:
    if (runtime := current_runtime()) and runtime.stream != stream.stream_id:
        runtime.streams()
        runtime.stream = stream.stream_id
    _entered[-1] = stream


@contextlib.contextmanager
def on_stream(stream: Stream | None) -> Iterator[None]:
    with stream or contextlib.nullcontext():
        yield
