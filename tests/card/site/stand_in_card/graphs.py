"""The base of `torch.cuda.CUDAGraph`, and the capture of launches that Python runs."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

from stand_in_card.library import Callback, card

_pool_ids = itertools.count(1)


def _new_pool() -> tuple[int, int]:
    return 0, next(_pool_ids)


class GraphBase:
    capturing: ClassVar["GraphBase | None"] = None

    def __new__(cls, keep_graph: bool = False) -> Self:
        graph = super().__new__(cls)
        GraphBase.reset(graph)
        return graph

    def __init__(self, keep_graph: bool = False) -> None:
        pass

    def reset(self) -> None:
        self._native = _NativeGraph()
        self._pool: tuple[int, int] | None = None

    def register_generator_state(self, generator: Any) -> None:
        card.graph_register_generator(self._native.handle, generator)

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        self._pool = pool or _new_pool()
        card.graph_begin(self._native.handle, self._pool[1])
        GraphBase.capturing = self

    def capture_end(self) -> None:
        GraphBase.capturing = None
        if card.graph_end(self._native.handle) == 0:
            warnings.warn(
                "The CUDA Graph is empty. This usually means that the graph was attempted to be "
                "captured on wrong device or stream.",
                stacklevel=2,
            )

    def instantiate(self) -> None:
        pass

    def replay(self) -> None:
        card.graph_replay(self._native.handle)
        if self._native.errors:
            raise self._native.errors.pop()

    def pool(self) -> tuple[int, int]:
        if self._pool is None:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._pool


class _NativeGraph:
    """Owns the library's graph, and the callbacks that its nodes point to."""

    def __init__(self) -> None:
        self.handle = card.graph_new()
        self.callbacks: list[Any] = []
        self.errors: list[Exception] = []
        self._delete = card.graph_delete  # Globals may be gone when Python exits.

    def __del__(self) -> None:
        self._delete(self.handle)


def capture(launch: Callable[[], None]) -> None:
    """Add a node to the graph that the current stream is capturing."""
    native = GraphBase.capturing._native
    errors = native.errors

    def launch_and_keep_error() -> None:
        try:
            launch()
        except Exception as error:  # ctypes would print it and go on
            errors.append(error)

    native.callbacks.append(Callback(launch_and_keep_error))
    card.capture_launch(native.callbacks[-1])


BINDINGS = {
    "_CUDAGraph": GraphBase,
    "_graph_pool_handle": _new_pool,
    "_cuda_isCurrentStreamCapturing": lambda: card.is_capturing(),
}
