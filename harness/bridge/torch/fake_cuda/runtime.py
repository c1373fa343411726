"""What the fake GPU knows of a session's work: the devices, the streams and a graph's capture.

All of that takes seeing every torch operator, which is slow. So the dispatch mode that does it is
installed only once a host tensor, a second device, a stream or a graph is in use.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Final

import numpy as np
import torch
from torch.utils import _python_dispatch

from kernelgauge.bridge.launch_mode import CPU, STACK, LaunchMode
from kernelgauge.bridge.memory import storage_of
from kernelgauge.bridge.torch.dispatch.mode import PassiveMode
from kernelgauge.bridge.torch.dispatch.operators import flat, has_python_body, is_custom, operator
from kernelgauge.bridge.torch.fake_cuda.places import ON_GPUS, Place, place_of, put
from kernelgauge.bridge.torch.fake_cuda.recording import Recording
from kernelgauge.bridge.torch.fake_cuda.timeline import Clock, MemoryUse, Timeline
from kernelgauge.model.places import users_line

_READS_ON_HOST: Final = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_SHAPE_ONLY: Final = (
    "_like",
    "new_empty",
    "new_empty_strided",
    "new_zeros",
    "new_ones",
    "new_full",
)
_INDEXING: Final = ("index", "index_put", "_index_put_impl")


def current_runtime() -> "Runtime | None":
    """The innermost mode's runtime. A reference, a builder, an exact run or a dry run has none."""
    return getattr(STACK[-1], "runtime", None) if STACK else None


def _user_modes() -> list[Any]:
    """The active dispatch modes, except torch's own tracing ones, which always stay innermost."""
    stack = _python_dispatch._get_current_dispatch_mode_stack()
    return [mode for mode in stack if not hasattr(mode, "_mode_key")]


class Runtime:
    def __init__(self, mode: LaunchMode, keeps_host_apart: bool) -> None:
        self._report = mode.report
        self.keeps_host_apart = keeps_host_apart  # tensors made with no device are on the host
        self.device_count, self.current_device = 1, 0
        self.stream = 0
        self.timeline: Timeline | None = None
        self.recording: Recording | None = None
        self._is_idle = False  # the host has waited for the GPU, and no launch has followed
        self.is_watching = False
        self._watcher = _Watcher(self)
        self._depth = 0  # of operators that the watcher is running

    def watch(self) -> None:
        """Put the watcher below all other dispatch modes, whose scopes may end before its own."""
        self.is_watching = True
        above = _user_modes()
        if not self._depth and self._watcher not in above:
            self._restack([self._watcher, *above], len(above))

    def stop_watching(self) -> None:
        stack = _user_modes()
        if self._watcher in stack:
            self._restack([mode for mode in stack if mode is not self._watcher], len(stack))
        self.timeline, self.recording, self._is_idle, self.is_watching = None, None, False, False

    @staticmethod
    def _restack(modes: Sequence[Any], count: int) -> None:
        for _ in range(count):
            _python_dispatch._pop_mode()
        for mode in modes:
            _python_dispatch._push_mode(mode)

    def streams(self) -> Timeline:
        self.watch()
        self.timeline = self.timeline or Timeline(self.stream, self._is_idle)
        return self.timeline

    def host_waits(
        self, what: str, until: Clock | None = None, *, everything: bool = False
    ) -> None:
        """Note that the host waits: for the current stream, the clock `until`, or `everything`."""
        if self.recording is not None:
            raise RuntimeError(
                f"CUDA error: operation not permitted when stream is capturing: {what}"
            )
        self._is_idle = True
        if self.timeline is not None:
            until = self.timeline.now(self.stream) if until is None else until
            self.timeline.wait_on_host(None if everything else until)

    def did(self, name: str, uses: list[MemoryUse]) -> None:
        self._is_idle = False
        if self.timeline is not None and (fault := self.timeline.add(self.stream, name, uses)):
            self._report(fault)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if getattr(kwargs.get("device"), "type", None) == "cuda":  # in a traced graph
            return put(self.run(op, args, kwargs | {"device": CPU}), Place.GPU)
        about, given = operator(op), flat([args, *kwargs.values()])
        if about.is_view or any(tensor.is_meta for tensor in given):
            return op(*args, **kwargs)
        place = self._place_of_result(about.name, given)
        written = flat(
            [args[at] if at < len(args) else kwargs.get(name) for at, name in about.written]
        )
        on_gpu = not place.is_host and bool(self.timeline or self.recording)
        if on_gpu and self.recording:
            self.recording.will_write(_storages(written))
        with self._running():
            result = op(*args, **kwargs)
        known = _storages(given)
        made = [tensor for tensor in flat([result]) if storage_of(tensor) not in known]
        for tensor in made:
            put(tensor, place)
        if on_gpu:
            self._note(op, (args, kwargs), result, given, written, made)
        return result

    def _place_of_result(self, name: str, given: list[torch.Tensor]) -> Place:
        """Where an operator's result lies. A factory that the user calls corrects this later."""
        places = {place_of(tensor) for tensor in given}
        if places.issuperset(ON_GPUS) and self.device_count > 1 and name != "copy":
            if users_line() and any(
                tensor.dim() and place_of(tensor) is Place.GPU for tensor in given
            ):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    "devices, cuda:0 and cuda:1!"
                )
        if Place.SECOND_GPU in places or (not places and self.device_count > 1):
            return Place.SECOND_GPU
        on_host = places and Place.GPU not in places and self.keeps_host_apart
        return Place.UNPLACED if on_host else Place.GPU

    def _note(
        self,
        op: Any,
        arguments: Any,
        result: Any,
        given: list[torch.Tensor],
        written: list[torch.Tensor],
        made: list[torch.Tensor],
    ) -> None:
        name, source = operator(op).name, users_line()
        for keeper in (self.timeline, self.recording):
            if keeper is not None:
                keeper.allocated(_storages(made))
        if name.startswith(("empty", "new_empty")):
            return
        if name.endswith(_SHAPE_ONLY) and self.recording:
            self.recording.keep(_storages(given))  # only their shapes matter
        read = [] if name.endswith(_SHAPE_ONLY) else given
        uses = [
            MemoryUse(storage, partial(_mark_view, _byte_layout(tensor)), writes, source=source)
            for tensors, writes in ((read, False), (written + made, True))
            for tensor in tensors
            if (storage := storage_of(tensor)) is not None and not place_of(tensor).is_host
        ]
        self.did(f"torch's {name}" if source else "the caller", uses)
        if _reads_on_host(op, arguments[0]):
            self.host_waits("the host reads a tensor's values, or a shape that they decide")
        elif self.recording:
            self.recording.add(name, source, op, arguments, result)


class _Watcher(PassiveMode):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._runtime = runtime

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_plain = isinstance(op, torch._ops.OpOverload) and set(types) <= {torch.Tensor}
        if current_runtime() is not self._runtime or not is_plain:
            return op(*args, **kwargs)
        if is_custom(op) and has_python_body(op):
            return self.run_inside(op, args, kwargs)
        return self._runtime.run(op, args, kwargs)


def _storages(tensors: list[torch.Tensor]) -> set[torch.UntypedStorage]:
    return {storage for tensor in tensors if (storage := storage_of(tensor)) is not None}


def _reads_on_host(op: Any, args: Sequence[Any]) -> bool:
    if operator(op).name in _INDEXING:  # by a mask, whose count decides a shape
        is_fill = len(args) > 2 and args[2].numel() == 1
        return not is_fill and any(index.dtype == torch.bool for index in flat([args[1]]))
    return not _READS_ON_HOST.isdisjoint(op.tags)


def _byte_layout(tensor: torch.Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    size = tensor.element_size()
    strides = tuple(stride * size for stride in tensor.stride())
    return int(tensor.storage_offset()) * size, (*tensor.shape, size), (*strides, 1)


def _mark_view(layout: tuple[int, tuple[int, ...], tuple[int, ...]], mask: np.ndarray) -> None:
    start, shape, strides = layout
    np.lib.stride_tricks.as_strided(mask[start:], shape, strides)[...] = True
