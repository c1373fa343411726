"""What a front end hands to a launch mode.

A front end intercepts the launches of one language, and passes each to the innermost mode as a
`KernelCall`. The mode takes the call only as far as it needs: it binds it, compiles it, has the
engine run it, or lets it through to a GPU. So no mode knows a language or an engine.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelgauge.bridge.targets import TargetKernel
from kernelgauge.engines.core.engine import Code, Engine
from kernelgauge.engines.core.records import Argument, Grid
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.gpus import Gpu

PointerMaker = Callable[[str, Any], Argument]
"""Takes an argument's name, and its tensor or another object that has a `data_ptr()`."""

LaunchListener = Callable[[Grid, dict[str, Any]], None]
"""Takes the grid and the compile-time constants of a launch that is about to reach a GPU."""


class BoundLaunch(ABC):
    """A call whose arguments have been matched with the kernel's parameters, for one card."""

    engine: Engine[Any]  # the one that reads this front end's code

    @abstractmethod
    def grid(self) -> Grid: ...

    @abstractmethod
    def arguments(self, pointer: PointerMaker) -> list[Argument]:
        """One value for each parameter of the compiled code."""


class UncompiledLaunch(BoundLaunch):
    @abstractmethod
    def variant(self) -> str:
        """A GPU compiles the kernel once for each value of this."""


class CompiledLaunch(BoundLaunch):
    @property
    @abstractmethod
    def code(self) -> Code: ...

    def constants(self) -> dict[str, Any]:
        """The arguments that are compiled in, by name."""
        return {}

    @property
    def cuda_arch(self) -> int | None:
        """For CUDA C++, the value of `__CUDA_ARCH__` with which its code was compiled."""
        return None

    def written_arguments(self) -> frozenset[int]:
        """The positions among `arguments` of the tensors that the launch may write."""
        return self.code.writes

    def integers(self) -> dict[str, int]:
        """The integers among the arguments, by name."""
        return {}

    @abstractmethod
    def require_fit(self) -> None:
        """Raise what the card would raise for a kernel that is too large or does not compile."""

    @abstractmethod
    def allocate_scratch(self, grid: Grid) -> None:
        """Ask the user's allocator for the memory that a launch on the card would ask for."""

    @abstractmethod
    def result(self) -> Any:
        """What the intercepted call returns."""


@dataclass(frozen=True)
class KernelCall(ABC):
    """One launch as the user's code wrote it, below any autotuner.

    A subclass adds no field, since modes make calls anew to replay them or to swap their tensors.
    """

    function: Any  # the front end's own object for the kernel
    grid: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    warmup: bool  # compile only

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def bind(self, gpu: Gpu) -> UncompiledLaunch:
        """This is quick, and compiles nothing."""

    @abstractmethod
    def compile(self, gpu: Gpu) -> CompiledLaunch:
        """Bind the call and make the code for its engine. Raises what it would raise on `gpu`."""

    def for_target(self, gpu: Gpu) -> TargetKernel:
        """Bind the call for the compiler that makes the card's machine code."""
        raise Unsupported(f"the front end of {self.name} has no compiler for {gpu.arch}")

    def compile_time_arguments(self) -> dict[str, str] | None:
        """The text of each, by name. None means that nothing is compiled at a launch."""
        return None

    @abstractmethod
    def do_host_work(self, gpu: Gpu) -> None:
        """Do what a launch of a compiled kernel does on the host, so that it can be timed."""

    @abstractmethod
    def uncompiled_result(self) -> Any:
        """What the intercepted call returns if nothing was compiled for it."""

    @abstractmethod
    def run_on_gpu(self, listener: LaunchListener, *, with_assertions: bool) -> Any:
        """Make the real launch. `with_assertions` compiles the kernel's own assertions in."""


def map_arguments(change: Callable[[torch.Tensor], torch.Tensor], call: KernelCall) -> KernelCall:
    """The call with `change` applied to each tensor, also in tuples and tensor descriptors."""

    def changed(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return change(value)
        if isinstance(value, tuple):
            items = [changed(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(getattr(value, "base", None), torch.Tensor):
            value = copy.copy(value)
            value.base = change(value.base)
        return value

    keywords = {name: changed(value) for name, value in call.kwargs.items()}
    return replace(call, args=changed(call.args), kwargs=keywords)
