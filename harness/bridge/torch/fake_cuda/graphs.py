"""`torch.cuda.CUDAGraph` and `torch.cuda.graph` on the fake GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kernelgauge.bridge.launch_mode import current
from kernelgauge.bridge.torch.fake_cuda import streams
from kernelgauge.bridge.torch.fake_cuda.recording import Recording
from kernelgauge.bridge.torch.fake_cuda.runtime import Runtime, current_runtime
from kernelgauge.model.errors import Unsupported


def _runtime() -> Runtime:
    runtime = current_runtime()
    if runtime is None:  # a replay that did nothing could pass a test
        current().fail(Unsupported("CUDA graphs are emulated only in a kernel's ordinary run"))
    return runtime


def is_capturing() -> bool:
    runtime = current_runtime()
    return runtime is not None and runtime.recording is not None


def pool_handle() -> tuple[int, int]:
    return 0, 0


class Graph:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recording: Recording | None = None

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        if streams.current_stream() is streams.DEFAULT_STREAM:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        _runtime().watch()
        self._recording = _runtime().recording = Recording()

    def capture_end(self) -> None:
        runtime = _runtime()
        if runtime.recording is not None:
            runtime.recording.undo()
        runtime.recording = None
        if runtime.timeline is not None:  # none of it has really been started
            runtime.timeline.wait_on_host(runtime.timeline.now(runtime.stream))

    def replay(self) -> None:
        if self._recording is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        _runtime()
        self._recording.replay()

    def reset(self) -> None:
        self._recording = None

    def pool(self) -> tuple[int, int]:
        return pool_handle()

    def instantiate(self) -> None:
        pass


@contextlib.contextmanager
def graph(
    cuda_graph: Graph, pool: Any = None, stream: streams.Stream | None = None, **options: Any
) -> Iterator[None]:
    streams.host_waits("torch.cuda.graph", everything=True)
    with stream or streams.Stream():
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()
