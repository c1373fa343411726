"""Requests about streams and events, which are those of the fake GPU."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Final

from kernelgauge.bridge.cuda.calls import ExtensionCall
from kernelgauge.bridge.torch.fake_cuda import graphs, streams
from kernelgauge.bridge.torch.fake_cuda.runtime import current_runtime
from kernelgauge.model.errors import Unsupported

_LEGACY: Final = 1  # These are the handles cudaStreamLegacy and cudaStreamPerThread.
_PER_THREAD: Final = 2


def _stream_of(handle: int) -> streams.Stream:
    if handle in (0, _LEGACY):
        return streams.DEFAULT_STREAM
    stream = copy.copy(streams.DEFAULT_STREAM)
    stream.cuda_stream = stream.stream_id = handle
    return stream


@contextlib.contextmanager
def _outside_any_capture() -> Iterator[None]:
    """A graph is captured on another stream than the default one, whose work it leaves out."""
    runtime = current_runtime()
    if runtime is None or runtime.recording is None:
        yield
        return
    recording, runtime.recording = runtime.recording, None
    try:
        yield
    finally:
        runtime.recording = recording


class StreamOrder:
    """Puts an extension's work on the streams that it names."""

    def __init__(self) -> None:
        self.blocking = {_PER_THREAD}  # These take turns with the default stream.

    @contextlib.contextmanager
    def on(self, call: ExtensionCall, handle: int) -> Iterator[streams.Stream]:
        stream = _stream_of(handle)
        with contextlib.ExitStack() as stack:
            if stream is streams.DEFAULT_STREAM:
                call.await_blocking_streams()
                stack.enter_context(_outside_any_capture())
            elif handle in self.blocking:
                stream.wait_stream(streams.DEFAULT_STREAM)
                call.blocking_streams.append(stream)
            yield stack.enter_context(stream)


class CurrentStreamRequests:
    def get_stream(self) -> int:
        return streams.current_stream().stream_id

    def is_capturing(self) -> bool:
        return graphs.is_capturing()


class StreamRequests:
    def __init__(self, order: StreamOrder) -> None:
        self._order = order
        self._events: dict[int, streams.Event] = {}

    def _event(self, handle: int) -> streams.Event:
        if handle not in self._events:
            raise Unsupported("it uses a CUDA event that the extension did not create")
        return self._events[handle]

    def set_stream(self, call: ExtensionCall, handle: int) -> None:
        streams.set_stream(_stream_of(handle))

    def create_stream(self, call: ExtensionCall, is_blocking: int) -> int:
        handle = streams.Stream().stream_id
        if is_blocking:
            self._order.blocking.add(handle)
        return handle

    def wait_for_stream(self, call: ExtensionCall, handle: int) -> None:
        with self._order.on(call, handle) as stream:
            stream.synchronize()

    def wait_for_device(self, call: ExtensionCall) -> None:
        streams.host_waits("cudaDeviceSynchronize()", everything=True)

    def create_event(self, call: ExtensionCall) -> int:
        event = streams.Event()
        self._events[event.cuda_event] = event
        return event.cuda_event

    def destroy_event(self, call: ExtensionCall, event: int) -> None:
        self._events.pop(event, None)

    def record_event(self, call: ExtensionCall, event: int, handle: int) -> None:
        with self._order.on(call, handle) as stream:
            self._event(event).record(stream)

    def make_stream_wait(self, call: ExtensionCall, handle: int, event: int) -> None:
        self._event(event).wait(_stream_of(handle))

    def wait_for_event(self, call: ExtensionCall, event: int) -> None:
        self._event(event).synchronize()

    def nanoseconds_between(self, call: ExtensionCall, start: int, end: int) -> int:
        return round(1e6 * self._event(start).elapsed_time(self._event(end)))
