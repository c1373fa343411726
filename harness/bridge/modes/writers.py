"""Learn on a GPU whether a call runs device code that is neither torch's nor Triton's.

Such code is no launch and no operator, so nothing sees it start. It is known by its effect: the
bytes of a storage change between two operators or launches.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from kernelgauge.bridge import memory
from kernelgauge.bridge.front_end import KernelCall, map_arguments
from kernelgauge.bridge.modes.activation import activate
from kernelgauge.bridge.modes.native import NativeSession
from kernelgauge.bridge.torch.dispatch.mode import DispatchMode
from kernelgauge.bridge.torch.dispatch.operators import flat, has_python_body, is_custom, run_body
from kernelgauge.bridge.triton.announcements import around_launches
from kernelgauge.bridge.tuning.tuner import Tuning
from kernelgauge.model.gpus import find_gpu


class Writers(DispatchMode):
    """Keeps a copy of each storage on the GPU, as torch or Triton last left it."""

    def __init__(self) -> None:
        super().__init__()
        self.met_native_code = False
        self.met_kept_kernel = False  # a Triton launch that went round `kernel[grid](...)`
        # Tensors on the GPU that the calls used, and were neither given nor seen to make.
        self.kept: dict[int, torch.Tensor] = {}
        self.foreign: set[torch.UntypedStorage] = set()  # those that torch did not allocate
        self._copies: WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = WeakKeyDictionary()
        self._kept_storages: set[torch.UntypedStorage] = set()
        self._met_graph = False

    def given(self, tensors: Iterable[torch.Tensor]) -> None:
        """Accept these tensors' present bytes as not written by native code."""
        for tensor in tensors:
            if (storage := _storage_on_gpu(tensor)) is not None:
                self._remember(storage)

    def used(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if (storage := _storage_on_gpu(tensor)) is None:
                continue
            if storage in self._copies:
                self._compare(storage)
            else:
                self._remember(storage)
                self._kept_storages.add(storage)
                if not storage.resizable():
                    self.foreign.add(storage)
            if storage in self._kept_storages:
                self.kept[id(tensor)] = tensor

    def compare_all(self, *_: object) -> None:
        for storage in list(self._copies):
            self._compare(storage)

    def remember_all(self, *_: object) -> None:
        """A Triton kernel may write to any storage, through a table of addresses."""
        for storage in list(self._copies):
            self._remember(storage)

    def _can_read(self) -> bool:
        """False once a graph is captured: a read would spoil that, and replays write unseen."""
        self._met_graph = self._met_graph or torch.cuda.is_current_stream_capturing()
        if not self._met_graph:
            torch.cuda.synchronize()  # The work may be on any stream.
        return not self._met_graph

    def _remember(self, storage: torch.UntypedStorage) -> None:
        with torch._C._DisableTorchDispatch():
            data = memory.elements_of(storage, torch.uint8)
            self._copies[storage] = data.clone() if self._can_read() else data[:0].clone()

    def _compare(self, storage: torch.UntypedStorage) -> None:
        copy = self._copies[storage]
        if self._can_read() and len(copy) == storage.nbytes():
            with torch._C._DisableTorchDispatch():
                self.met_native_code |= not torch.equal(
                    memory.elements_of(storage, torch.uint8), copy
                )

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        arguments = flat([*args, *kwargs.values()])
        self.used(arguments)
        is_plain = isinstance(op, torch._ops.OpOverload) and set(types) <= {torch.Tensor}
        if is_plain and is_custom(op) and any(tensor.is_cuda for tensor in arguments):
            if has_python_body(op):
                with self.again():
                    return run_body(op, args, kwargs, "cuda")
            self.met_native_code = True
        result = op(*args, **kwargs)
        made = flat([result])
        if is_plain and "empty" in op.name() and self._can_read():
            # Cached memory may already hold the very bytes that native code is about to write.
            for tensor in made:
                memory.mark_unwritten(tensor)
        self.given([*arguments, *made])
        return result


def _storage_on_gpu(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    return memory.storage_of(tensor) if tensor.is_cuda else None


class _WatchedSession(NativeSession):
    watches_addresses = True

    def __init__(self, writers: Writers, *args: Any) -> None:
        super().__init__(*args)
        self._writers = writers

    def left_unwritten(self, tensor: torch.Tensor) -> None:
        """`Writers` has filled it already."""

    def address_of(self, tensor: torch.Tensor) -> int:
        self._writers.used([tensor])
        return tensor.data_ptr()

    def close(self) -> None:
        self._writers.met_kept_kernel |= any(launch.is_direct for launch in self.launches)
        super().close()

    def launch(self, call: KernelCall) -> Any:
        def use(tensor: torch.Tensor) -> torch.Tensor:
            self._writers.used([tensor])
            return tensor

        map_arguments(use, call)
        self._writers.compare_all()
        try:
            return super().launch(call)
        finally:
            self._writers.remember_all()


@contextlib.contextmanager
def watching_launches(
    writers: Writers, device: torch.device, gpu: str, tuning: Tuning
) -> Iterator[None]:
    """Launches run on the GPU, and `writers` does not take their stores for those of native code.

    Triton's hooks also announce the launches of a compiled kernel that a library has kept.
    """
    with (
        around_launches(writers.compare_all, writers.remember_all),
        activate(_WatchedSession(writers, find_gpu(gpu), False, device, tuning)),
    ):
        yield
