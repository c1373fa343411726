"""Capture a CUDA graph so that a failure leaves torch as it was.

If CUDA has invalidated a capture, `CUDAGraph.capture_end` raises before it has tidied up. The
capture's stream then stays current. In torch 2.11 the allocator also keeps routing to the graph's
pool, so that it cannot free its cache, and the default generator refuses every further draw.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from kernelgauge.bridge.launch_mode import cuda_is_faked
from kernelgauge.bridge.modes.contexts import cuda_module

# The allocator of pinned memory keeps a pointer to each of these, and Python cannot withdraw it.
_failed_graphs: list[Any] = []


@contextlib.contextmanager
def capturing(graph: Any, pool: Any, stream: Any = None) -> Iterator[None]:
    """Like `torch.cuda.graph`, on the real or the fake GPU. `pool` is a `graph_pool_handle()`."""
    if cuda_is_faked():
        with cuda_module().graph(graph, pool=pool, stream=stream):
            yield
        return
    home = torch.cuda.current_stream()
    refusal: BaseException | None = None
    try:
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            capture_stream = torch.cuda.current_stream()
            try:
                yield
            except BaseException as error:
                refusal = error
            torch.cuda.set_stream(capture_stream)  # A capture can end only on its own stream.
    except Exception:
        _failed_graphs.append(graph)
        torch.cuda.set_stream(home)
        _release_pool(pool)
        _reset_generator()
        if refusal is None:
            raise
    if refusal is not None:
        raise refusal  # It names the line at fault, which the error of `capture_end` does not.


def _release_pool(pool: Any) -> None:
    device = torch.cuda.current_device()
    # A later torch has ended the routing itself, and need not keep these private names.
    with contextlib.suppress(RuntimeError, AttributeError):
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)


def _reset_generator() -> None:
    """Only the end of a capture that succeeds takes the default generator out of capture mode."""
    with torch._C._DisableTorchDispatch():
        flag = torch.empty(1, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            flag.zero_()  # Torch warns of an empty graph.
