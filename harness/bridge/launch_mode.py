"""A launch mode decides how kernel launches and tensor allocations are handled.

Launch modes nest, and the innermost one applies.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch

from kernelgauge.bridge.front_end import CompiledLaunch, KernelCall
from kernelgauge.bridge.tuning.tuner import Tuner, Tuning
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Kind
from kernelgauge.model.gpus import Gpu

CPU = torch.device("cpu")
META = torch.device("meta")
CUDA = torch.device("cuda", 0)


class LaunchWatcher(ABC):
    """Sees the launches of a mode, and those of any `kg.emulate` inside it."""

    reads_code = True  # If not, a launch on a GPU is not compiled for an engine as well.

    @abstractmethod
    def around(
        self, mode: "LaunchMode", call: KernelCall, compiled: CompiledLaunch | None
    ) -> AbstractContextManager[None]:
        """The launch runs inside this. On a GPU, code that no engine reads has no `compiled`."""

    def failed(self, kernel: str, problem: KernelFault | Unsupported) -> None:  # noqa: B027
        """Called when a launch ends in a problem, or cannot be shown to `around`."""


class LaunchMode:
    native = False  # launches reach a real GPU
    watches_addresses = False  # `data_ptr()` goes through `address_of`

    def __init__(self, gpu: Gpu, fakes_cuda: bool, device: torch.device, tuning: Tuning) -> None:
        self.gpu = gpu
        self.fakes_cuda = fakes_cuda  # users' code is told that it runs on `gpu`
        self.device = device  # where tensors on that GPU really are
        self.defaults_to_gpu = False
        self.tuner = Tuner(tuning)
        self.watcher: LaunchWatcher | None = None
        # Given a launch, its engine, its code and its options, this returns the options to use.
        self.inspector: Callable[..., Any] | None = None
        self.problem: KernelFault | Unsupported | None = None
        self.notes: list[str] = []
        self.gaps: list[str] = []  # what ran, and was not checked
        self.failed_builds: list[str] = []  # why, for each extension that could not be loaded
        self.waived: Mapping[Kind, str] = {}  # with the reason for each
        self.waived_faults: dict[str, KernelFault] = {}  # by their text, so each is kept once

    def launch(self, call: KernelCall) -> Any:
        raise NotImplementedError

    def allocate(
        self, factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call one of torch's factories for the user, its `device` already translated."""
        return factory(*args, **kwargs)

    def left_unwritten(self, tensor: torch.Tensor) -> None:
        """Called with each result of `torch.empty` and the other uninitialised factories."""

    def takes_bands(self) -> bool:
        """Whether a tensor that is made now may be moved between guard bands."""
        return False

    def was_moved(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """Called when a tensor that was just made is replaced by its copy between guard bands."""

    def has_values(self, tensor: torch.Tensor) -> bool:
        return True

    def home_of(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.device:
        """Where a tensor really goes when it is moved to the GPU as `dtype`."""
        return self.device

    def address_of(self, tensor: torch.Tensor) -> int:
        return tensor.data_ptr()

    def scalar_for_host_code(self, value: float) -> float:
        """What an extension's C++ is given for a float argument."""
        return value

    def waits(self, what: str) -> None:
        """Called before the user's code waits for the GPU."""

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def note_failed_build(self, reason: str) -> None:
        """The user's code may catch the error and fall back to torch, which must earn no pass."""
        self.failed_builds.append(reason)
        self.gaps.append(reason)

    def report(self, fault: KernelFault) -> None:
        """Raise a fault that the work could survive, or record it if its kind is waived."""
        if fault.kind not in self.waived:
            self.fail(fault)
        self.waived_faults.setdefault(str(fault), fault)

    @property
    def remarks(self) -> list[str]:
        """All that a user of `kg.emulate()` is told, each sentence once."""
        faults = self.waived_faults.values()
        waived = [f"Waived, since {self.waived[fault.kind]}: {fault}" for fault in faults]
        return list(dict.fromkeys([*waived, *self.notes, *self.gaps]))

    def close(self) -> None:
        self.tuner.restore()

    def fail(self, problem: KernelFault | Unsupported) -> NoReturn:
        """Raise, and remember the first problem in case the user's wrapper swallows it."""
        self.problem = self.problem or problem
        raise problem


# Shared by all threads: on a GPU, backward runs in a thread of its own.
STACK: list[LaunchMode] = []


def current() -> LaunchMode:
    if not STACK:
        raise RuntimeError("this object was made under kg.emulate() and works only inside it")
    return STACK[-1]


def cuda_is_faked() -> bool:
    return bool(STACK) and STACK[-1].fakes_cuda
