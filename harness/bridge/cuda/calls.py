"""One call of an extension's function, from Python into C++ and back.

Inside it, tensors carry the labels of a GPU. Whenever the extension runs an operator or launches a
kernel, the labels come off, so that torch and the harness go on seeing plain tensors.
"""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kernelgauge.bridge import memory
from kernelgauge.bridge.cuda.labels import Labels, is_labelled, remove_label
from kernelgauge.bridge.cuda.temporaries import Temporaries, holders_of
from kernelgauge.bridge.cuda.views import NamedView, named_tensors
from kernelgauge.bridge.launch_mode import STACK, cuda_is_faked
from kernelgauge.bridge.torch.fake_cuda import streams
from kernelgauge.bridge.torch.fake_cuda.placement import on_gpu, on_host, ordinal_of
from kernelgauge.bridge.torch.fake_cuda.runtime import current_runtime
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Kind
from kernelgauge.model.places import users_line


class _Running(threading.local):
    call: "ExtensionCall | None" = None  # whose own code this thread is running


_running = _Running()


def running_call() -> "ExtensionCall | None":
    return _running.call


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    """In a run with no runtime, such as an exact one, the answer is that of the checked run."""
    return cuda_is_faked() and on_gpu(tensor) and bool(current_runtime() or not on_host(tensor))


class ExtensionCall:
    def __init__(self, name: str, kept: dict[int, NamedView]) -> None:
        """`kept` has the tensors that C++ may hold from earlier calls. This call updates it."""
        self.name = name
        self.views: list[NamedView] = []  # those that were given, and those that were allocated
        self.freed: list[NamedView] = []
        self.problem: BaseException | None = None  # the first, which `end` raises
        self.blocking_streams: list[streams.Stream] = []  # the default one has yet to await these
        self._kept = kept
        self._labels, self._temporaries = Labels(), Temporaries()
        self._holders_at_start: dict[int, int] = {}  # of each tensor that was given
        self._is_inside = False
        self._shows_gpu = cuda_is_faked()
        self._outer = running_call()  # it has called back into Python

    @property
    def kept_views(self) -> list[NamedView]:
        return [view for view in self._kept.values() if view.tensor in self._labels]

    def is_on_gpu(self, tensor: torch.Tensor) -> bool:
        return tensor in self._labels

    def tensor_at(self, cpp_object: int) -> torch.Tensor:
        return self._labels.tensors[cpp_object]

    def begin(self, arguments: Mapping[str, Any]) -> None:
        if self._outer is not None:
            self._outer.leave()
        try:
            for name, value in arguments.items():
                for path, tensor in named_tensors(name, value):
                    self._take_argument(path, tensor)
        except BaseException:
            self._resume_outer()
            raise
        for key, view in list(self._kept.items()):
            if holders_of(view.tensor) <= 1:
                del self._kept[key]
            elif self._shows_gpu and on_gpu(view.tensor):
                self._labels.add(view.tensor, ordinal_of(view.tensor))
        self.enter()

    def _take_argument(self, name: str, tensor: torch.Tensor) -> None:
        if is_labelled(tensor):
            remove_label(tensor)
        if tensor.is_cuda or memory.storage_of(tensor) is None:
            what = "on a real GPU" if tensor.is_cuda else "no plain tensor"
            problem = Unsupported(f"{self.name} was built for the emulator, and {name} is {what}")
            self.keep(problem)
            raise problem
        self._holders_at_start[tensor._cdata] = holders_of(tensor)
        self.admit(tensor, _is_on_gpu(tensor), name)

    def admit(self, tensor: torch.Tensor, is_on_gpu: bool, name: str | None = None) -> None:
        """A tensor with no name is a view of another, whose bounds hold for it too."""
        if memory.storage_of(tensor) is None:
            return
        if is_on_gpu:
            self._labels.add(tensor, ordinal_of(tensor))
            self._temporaries.add_view(tensor)
        if name is not None:
            memory.expose(tensor)
            self.views.append(NamedView(name, tensor, is_on_gpu))

    def admit_temporary(self, tensor: torch.Tensor, name: str) -> None:
        """It is new on the GPU, where it could have the memory of any tensor that has died."""
        if dead := self._temporaries.take_dead():
            self.freed += [view for view in self.views if view.tensor.untyped_storage() in dead]
            self.views = [view for view in self.views if view.tensor.untyped_storage() not in dead]
        self._temporaries.add(tensor)
        self.admit(tensor, True, name)

    def take_back(self, value: Any) -> None:
        """Take the labels off the copies that C++ has made of tensors, with no operator."""
        for _, tensor in named_tensors("", value):
            if is_labelled(tensor):
                remove_label(tensor)
                self.admit(tensor, True)

    def enter(self) -> None:
        if self._shows_gpu:
            self._labels.put_on()
        _running.call, self._is_inside = self, True

    def leave(self) -> None:
        _running.call, self._is_inside = None, False
        if self._shows_gpu and (storage := self._labels.take_off()) is not None:
            self._report_host_access(storage)

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        self.leave()
        try:
            yield
        finally:
            self.enter()

    def _report_host_access(self, storage: torch.UntypedStorage) -> None:
        views = (*self.views, *self._kept.values())
        names = [view.name for view in views if view.tensor.untyped_storage() is storage]
        name = names[0] if names else "a tensor"
        message = (
            f"the host code of {self.name} reads or writes the GPU's memory, in {name}. With a "
            "card that is a segmentation fault: use a kernel, `.item()`, `.cpu()` or cudaMemcpy"
        )
        try:
            STACK[-1].report(KernelFault(Kind.DEVICE, message, users_line(), argument=name))
        except KernelFault as fault:
            self.keep(fault)

    def keep(self, problem: BaseException) -> None:
        self.problem = self.problem or problem
        if STACK and isinstance(problem, KernelFault | Unsupported):
            STACK[-1].problem = STACK[-1].problem or problem

    def await_blocking_streams(self) -> None:
        """Work on the default stream comes after that of each stream from `cudaStreamCreate`."""
        while self.blocking_streams:
            streams.DEFAULT_STREAM.wait_stream(self.blocking_streams.pop())

    def end(self, result: Any = None) -> None:
        """Raise the call's problem, if it has one. A second end does nothing."""
        if not self._is_inside:
            return
        self.leave()
        self.take_back(result)
        self.await_blocking_streams()
        for view in self.views:
            tensor = view.tensor
            holders_at_start = self._holders_at_start.get(tensor._cdata, 1)
            if view.is_on_gpu and holders_of(tensor) > holders_at_start:
                self._kept[tensor._cdata] = view
        self.views, self.freed = [], []
        self._labels, self._temporaries = Labels(), Temporaries()
        self._resume_outer(result)
        if self.problem is not None:
            raise self.problem from None

    def _resume_outer(self, result: Any = None) -> None:
        if self._outer is not None:
            for name, tensor in named_tensors(f"the result of {self.name}", result):
                self._outer.admit(tensor, _is_on_gpu(tensor), name)
            self._outer.enter()
