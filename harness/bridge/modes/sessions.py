"""Launch modes in which kernels really run, in the emulator or on a GPU, and are recorded."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from triton.runtime import _allocation
from triton.runtime.jit import JITFunction

from kernelgauge import emulator
from kernelgauge.bridge import memory
from kernelgauge.bridge.fake_cuda.driver import CompiledStandIn
from kernelgauge.bridge.launch_mode import LaunchMode
from kernelgauge.bridge.triton import binding
from kernelgauge.bridge.triton.autotune import label_of
from kernelgauge.bridge.triton.binding import KernelCall
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import SourceLine

_real_run = JITFunction.run

_FIRST_CAPABILITY_WITH_TMA = 90
_DESCRIPTOR_BYTES = 128  # the size and the alignment of one TMA descriptor


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: emulator.Grid
    constants: dict[str, Any] = field(hash=False)
    config: str | None = None
    configs: tuple[str, ...] = ()  # the labels of all the autotuner's configs
    trial: bool = False  # one of a cold autotuner's timing runs
    lines: frozenset[SourceLine] = frozenset()  # both are empty on a real GPU
    lines_reached: frozenset[SourceLine] = frozenset()


class Session(LaunchMode):
    def __init__(self, *args: Any, keeps_launches: bool = True) -> None:
        super().__init__(*args)
        self.launches: list[Launch] = []
        self._keeps_launches = keeps_launches

    def left_unwritten(self, tensor: torch.Tensor) -> None:
        memory.mark_unwritten(tensor)

    def _describe(self, call: KernelCall, named: dict[str, Any], grid: emulator.Grid) -> Launch:
        name, constants = call.function.__name__, binding.constants_of(call.function, named)
        choice = self.tuner.choice
        if choice is None:
            return Launch(name, grid, constants)
        return Launch(name, grid, constants, label_of(choice.config), choice.labels, choice.trial)


class NativeSession(Session):
    native = True

    def launch(self, call: KernelCall) -> Any:
        seen: list[Launch] = []

        def grid(named: dict[str, Any]) -> emulator.Grid:
            seen.append(self._describe(call, named, binding.grid_of(call.grid, named)))
            return seen[-1].grid

        compiled = _real_run(
            call.function, *call.args, grid=grid, warmup=call.warmup, **call.kwargs
        )
        self.launches += seen
        return compiled


class EmulatedSession(Session):
    watches_addresses = True

    def address_of(self, tensor: torch.Tensor) -> int:
        memory.expose(tensor)
        return tensor.data_ptr()

    def launch(self, call: KernelCall) -> Any:
        try:
            named, specialization = binding.bind(call, self.gpu)
            if not call.warmup:
                self._emulate(call, named, specialization)
        except (KernelFault, Unsupported) as problem:
            self.problem = self.problem or problem
            raise
        return CompiledStandIn(call, specialization)

    def _emulate(
        self, call: KernelCall, named: dict[str, Any], specialization: binding.Specialization
    ) -> None:
        launch = self._describe(call, named, binding.grid_of(call.grid, named))
        args = binding.flatten(specialization.types, named, PointerArguments())
        programs = math.prod(launch.grid)
        if specialization.lowered.makes_descriptors and programs > 0:
            if self.gpu.capability >= _FIRST_CAPABILITY_WITH_TMA:
                # Unused here, but on that GPU a launch with no allocator set is an error.
                _allocation._allocator.get()(programs * _DESCRIPTOR_BYTES, _DESCRIPTOR_BYTES, 0)
        try:
            kernel = specialization.kernel
            with binding.emulator_errors_as_unsupported():
                stats = emulator.launch(kernel, launch.grid, args, resolve=memory.AddressResolver())
            launch = replace(launch, lines=kernel.lines, lines_reached=stats.lines_reached)
        finally:
            if self._keeps_launches:
                self.launches.append(launch)
        for sentence in stats.notes:
            self.note(sentence)


class PointerArguments:
    """Makes the pointer arguments of one launch. Views of one storage share a buffer."""

    def __init__(self, buffer_of: memory.BufferMaker = memory.buffer_of) -> None:
        self._buffer_of = buffer_of
        self._buffers: dict[torch.UntypedStorage, emulator.Buffer] = {}

    def __call__(self, name: str, value: Any) -> emulator.Argument:
        tensor = getattr(value, "base", value)  # `triton.reinterpret` wraps a tensor
        if not isinstance(tensor, torch.Tensor):
            return int(value.data_ptr())
        storage = memory.storage_of(tensor)
        if storage is None or not tensor.is_cpu:
            raise Unsupported(
                f"{name} is a {type(tensor).__name__} on {tensor.device}, and the emulator runs "
                "on plain CPU tensors"
            )
        if storage not in self._buffers:
            self._buffers[storage] = self._buffer_of(storage)
        return memory.view_of(name, tensor, self._buffers[storage])
