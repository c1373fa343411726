"""Launch modes in which kernels really run, in the emulator or on a GPU, and are recorded."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from triton import knobs
from triton.runtime.jit import JITFunction

from kernelgauge.bridge import memory
from kernelgauge.bridge.launch_mode import STACK, LaunchMode, current
from kernelgauge.bridge.modes.autograd_thread import allocate_scratch
from kernelgauge.bridge.modes.device_work import HostPointer, misplaced, uses_of
from kernelgauge.bridge.modes.torch_launches import is_inductor_launching
from kernelgauge.bridge.torch.fake_cuda.driver import CompiledStandIn
from kernelgauge.bridge.torch.fake_cuda.places import place_of, put
from kernelgauge.bridge.torch.fake_cuda.runtime import Runtime
from kernelgauge.bridge.triton import binding
from kernelgauge.bridge.triton.assembly import LaunchCompiler
from kernelgauge.bridge.triton.autotune import label_of
from kernelgauge.bridge.triton.binding import KernelCall
from kernelgauge.bridge.triton.fit import require_fit
from kernelgauge.engines import ttir
from kernelgauge.engines.core.records import Argument, Buffer, Grid, LaunchOptions
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Engine, Kind, SourceLine
from kernelgauge.model.places import users_line

_real_run = JITFunction.run

_DESCRIPTOR_BYTES = 128  # the size and the alignment of one TMA descriptor


@dataclass(frozen=True)
class Launch:
    """One launch, and what was established for it. An engine sets each fact that it brings."""

    kernel: str
    grid: Grid
    constants: dict[str, Any] = field(hash=False)
    config: str | None = None
    configs: tuple[str, ...] = ()  # the labels of all the autotuner's configs
    trial: bool = False  # one of a cold autotuner's timing runs
    candidates: tuple[str, ...] = ()  # the labels of the configs that were left after pruning
    engine: Engine | None = None
    is_direct: bool = False  # through a `CompiledKernel` that a library has kept
    bounds_checked: bool = False  # each access was held to its tensor
    races_checked: bool = False
    allows_exact_run: bool = False
    allows_dry_run: bool = False
    lines: frozenset[SourceLine] = frozenset()  # all these are empty on a real GPU
    lines_reached: frozenset[SourceLine] = frozenset()
    call_lines: frozenset[SourceLine] = frozenset()  # of calls whose bodies are among the `lines`
    modelled_dots: frozenset[SourceLine] = frozenset()  # that had the card's own accumulation
    atomics: frozenset[SourceLine] = frozenset()
    integers: dict[str, int] = field(default_factory=dict, hash=False)  # among its arguments


class Session(LaunchMode):
    def __init__(self, *args: Any, keeps_launches: bool = True) -> None:
        super().__init__(*args)
        self.launches: list[Launch] = []
        self._keeps_launches = keeps_launches

    def left_unwritten(self, tensor: torch.Tensor) -> None:
        memory.mark_unwritten(tensor)

    def end_call(self) -> None:
        """What follows is the harness's own work."""

    def _describe(self, call: KernelCall, named: dict[str, Any], grid: Grid) -> Launch:
        name, constants = call.function.__name__, binding.constants_of(call.function, named)
        choice = self.tuner.choice
        if choice is None:
            return Launch(name, grid, constants)
        config, candidates = label_of(choice.config), tuple(map(label_of, choice.candidates))
        return Launch(name, grid, constants, config, choice.labels, choice.trial, candidates)


class NativeSession(Session):
    native = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._is_launching = False
        hooks = knobs.runtime.launch_enter_hook  # A profiler may have put its own in their place.
        self._hooks = hooks if isinstance(hooks, knobs.HookChain) else knobs.HookChain()
        self._hooks.add(self._note_direct_launch)

    def close(self) -> None:
        self._hooks.remove(self._note_direct_launch)
        super().close()

    def _note_direct_launch(self, metadata: Any) -> None:
        """Record the launch of a `CompiledKernel` that a library has kept. Its grid is not known.

        Inductor announces only some of its launches, and the others would look like fallbacks.
        """
        if self._is_launching or STACK[-1:] != [self] or is_inductor_launching():
            return
        name = metadata.data["name"] if metadata else ""
        launch = Launch(name, (0, 0, 0), {}, engine=Engine.GPU, is_direct=True, allows_dry_run=True)
        self.launches.append(launch)

    def takes_bands(self) -> bool:
        return not torch.cuda.is_current_stream_capturing()

    def launch(self, call: KernelCall) -> Any:
        seen: list[Launch] = []

        def grid(named: dict[str, Any]) -> Grid:
            seen.append(self._describe(call, named, binding.grid_of(call.grid, named)))
            return seen[-1].grid

        options = binding.with_assertions(call)
        self._is_launching = True
        try:
            compiled = _real_run(
                call.function, *call.args, grid=grid, warmup=call.warmup, **options
            )
        finally:
            self._is_launching = False
        self.launches += [
            replace(launch, engine=Engine.GPU, allows_dry_run=True) for launch in seen
        ]
        return compiled


@dataclass(frozen=True)
class Emulation:
    """The choices that an emulated session leaves."""

    host_apart: bool = False  # a kernel cannot be given a tensor that was made with no device
    exact_dot: bool = False  # every product has the card's own bits
    ideal_dot: bool = False  # none has, not even those of fp8
    mirrors: bool = False  # on a GPU, the emulator runs each launch too
    shuffle: int | None = None  # a seed for another order of programs
    waived: Mapping[Kind, str] = field(default_factory=dict)


class EmulatedSession(Session):
    watches_addresses = True

    def __init__(self, *args: Any, emulation: Emulation | None = None, **kwargs: Any) -> None:
        """With no `emulation` it serves a builder or a reference, and checks no host code."""
        super().__init__(*args, **kwargs)
        self._emulation = emulation or Emulation()
        self.waived = self._emulation.waived
        self.runtime = (
            Runtime(self, emulation.host_apart) if emulation and self.fakes_cuda else None
        )
        self._cores = ttir.TensorCores(self.gpu.capability, self._emulation.exact_dot)

    def takes_bands(self) -> bool:
        """A graph replays into the very storages that it has recorded."""
        return not (self.runtime and self.runtime.recording)

    def was_moved(self, old: torch.Tensor, new: torch.Tensor) -> None:
        put(new, place_of(old))
        if self.runtime and self.runtime.timeline:
            self.runtime.timeline.moved(old.untyped_storage(), new.untyped_storage())

    def address_of(self, tensor: torch.Tensor) -> int:
        memory.expose(tensor)
        return tensor.data_ptr()

    def end_call(self) -> None:
        if self.runtime:
            self.runtime.stop_watching()

    def close(self) -> None:
        self.end_call()
        super().close()

    def launch(self, call: KernelCall) -> Any:
        try:
            named, specialization = binding.bind(call, self.gpu)
            compiler = LaunchCompiler(call, self.gpu, specialization.lowered.text)
            if not call.warmup:
                require_fit(specialization, compiler, self.gpu)
                self._emulate(call, named, specialization, compiler)
        except HostPointer:  # a wrapper may catch this on a GPU too
            raise
        except (KernelFault, Unsupported) as problem:
            self.problem = self.problem or problem
            raise
        return CompiledStandIn(call, specialization, compiler)

    def _emulate(
        self,
        call: KernelCall,
        named: dict[str, Any],
        specialization: binding.Specialization,
        compiler: LaunchCompiler,
    ) -> None:
        launch = self._describe(call, named, binding.grid_of(call.grid, named))
        launch = replace(launch, engine=Engine.EMULATOR, allows_exact_run=True, allows_dry_run=True)
        pointers, runtime, emulation = PointerArguments(), self.runtime, self._emulation
        args = binding.flatten(specialization.types, named, pointers)
        if runtime and (fault := misplaced(runtime, launch.kernel, pointers.tensors)):
            if fault.kind not in self.waived:
                raise fault
            self.report(fault)
        scratch = (
            math.prod(launch.grid) * specialization.lowered.descriptors_made * _DESCRIPTOR_BYTES
        )
        if scratch > 0 and self.gpu.has_tma:
            # Unused here, but on that GPU a launch with no allocator set is an error.
            allocate_scratch(launch.kernel, scratch, _DESCRIPTOR_BYTES)
        if runtime and runtime.recording:
            runtime.recording.will_write(pointers.storages.values())
            arguments = (call.args, call.kwargs)
            runtime.recording.add(
                launch.kernel,
                users_line(),
                partial(_relaunch, call.function, launch.grid),
                arguments,
            )
        resolve, logs = (
            memory.AddressResolver(self._resolved(pointers)),
            bool(runtime and runtime.timeline),
        )
        options = LaunchOptions(
            waived=frozenset(Kind if runtime and runtime.recording else self.waived),
            multiprocessors=self.gpu.multiprocessors,
            shuffle=emulation.shuffle,
            writes=[] if logs else None,
            reads=[] if logs else None,
        )
        try:
            kernel = specialization.kernel_on(None if emulation.ideal_dot else self._cores)
            with binding.emulator_errors_as_unsupported():
                stats = ttir.launch(kernel, launch.grid, args, resolve, options, compiler)
            launch = replace(
                launch,
                bounds_checked=True,
                races_checked=stats.races_checked,
                lines=kernel.lines,
                lines_reached=stats.lines_reached,
                call_lines=kernel.call_lines,
                modelled_dots=kernel.modelled_dots & stats.lines_reached,
                atomics=kernel.atomics & stats.lines_reached,
                integers={name: value for name, value in named.items() if type(value) is int},
            )
        finally:
            if self._keeps_launches:
                self.launches.append(launch)
        if emulation.exact_dot and launch.modelled_dots and not self._cores.gives_the_cards_bits:
            self.gaps.append(
                f"The last bits of tl.dot in {launch.kernel} were not checked: the matrix cores "
                f"of the {self.gpu.name} are not modelled bit for bit"
            )
        if Kind.RACE not in self.waived:
            self.gaps += stats.race_gaps
        for sentence in stats.notes:
            self.note(sentence)
        for fault in () if runtime and runtime.recording else stats.waived:  # a replay shows those
            self.report(fault)
        if runtime:
            runtime.did(launch.kernel, list(uses_of(options, pointers.storages)))

    def _resolved(self, pointers: "PointerArguments") -> memory.BufferMaker:
        """For the storages that a kernel reaches through a table of addresses."""

        def buffer_of(storage: torch.UntypedStorage) -> Buffer:
            pointers.storages[storage.data_ptr()] = storage
            if self.runtime and self.runtime.recording:
                self.runtime.recording.will_write([storage])
            return memory.buffer_of(storage)

        return buffer_of


def _relaunch(function: Any, grid: Grid, /, *args: Any, **kwargs: Any) -> None:
    current().launch(KernelCall(function, grid, args, kwargs, warmup=False))


class PointerArguments:
    """Makes the pointer arguments of one launch. Views of one storage share a buffer."""

    def __init__(self, buffer_of: memory.BufferMaker = memory.buffer_of) -> None:
        self._buffer_of = buffer_of
        self._buffers: dict[torch.UntypedStorage, Buffer] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.storages: dict[int, torch.UntypedStorage] = {}  # by address

    def __call__(self, name: str, value: Any) -> Argument:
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
        self.tensors[name], self.storages[storage.data_ptr()] = tensor, storage
        return memory.view_of(name, tensor, self._buffers[storage])
