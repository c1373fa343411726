"""The launch mode in which an engine runs each kernel on the CPU, with every check on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from kernelgauge.bridge import memory
from kernelgauge.bridge.front_end import CompiledLaunch, KernelCall
from kernelgauge.bridge.launch_mode import current
from kernelgauge.bridge.modes.device_work import HostPointer, misplaced, uses_of
from kernelgauge.bridge.modes.non_finite import NonFiniteWatcher
from kernelgauge.bridge.modes.sessions import Session
from kernelgauge.bridge.torch.fake_cuda.places import place_of, put
from kernelgauge.bridge.torch.fake_cuda.recording import Recording
from kernelgauge.bridge.torch.fake_cuda.runtime import Runtime
from kernelgauge.engines.core.engine import failures_as_unsupported
from kernelgauge.engines.core.records import Argument, Buffer, Grid, LaunchOptions, LaunchStats
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import EngineKind, Kind
from kernelgauge.model.places import users_line


@dataclass(frozen=True)
class Emulation:
    """The options of an emulated session."""

    host_apart: bool = False  # a kernel cannot be given a tensor that was made with no device
    exact_dot: bool = False  # every product has the card's own bits
    ideal_dot: bool = False  # none has, not even those of fp8
    mirrors: bool = False  # on a GPU, the emulator runs each launch too
    finds_non_finite: bool = False  # a launch that makes a NaN or an infinity is at fault
    shuffle: int | None = None  # a seed for another order of programs
    waived: Mapping[Kind, str] = field(default_factory=dict)


class EmulatedSession(Session):
    watches_addresses = True

    def __init__(self, *args: Any, emulation: Emulation | None = None, **kwargs: Any) -> None:
        """With no `emulation`, it runs a builder or a reference, and checks no host code."""
        super().__init__(*args, **kwargs)
        self._emulation = emulation or Emulation()
        self.waived = self._emulation.waived
        if self._emulation.finds_non_finite:
            self.watcher = NonFiniteWatcher()
        self.runtime = (
            Runtime(self, emulation.host_apart) if emulation and self.fakes_cuda else None
        )

    def takes_bands(self) -> bool:
        """No tensor may move during a capture: a graph replays into the storages it recorded."""
        return not self._graph_in_capture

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
            compiled = call.compile(self.gpu)
            if not call.warmup:
                compiled.require_fit()
                if self.watcher is None or self._graph_in_capture:
                    self._run(call, compiled)
                else:
                    with self.watcher.around(self, call, compiled):
                        self._run(call, compiled)
        except HostPointer:  # a wrapper may catch this on a GPU too
            raise
        except (KernelFault, Unsupported) as problem:
            self.problem = self.problem or problem
            if self.watcher:
                self.watcher.failed(call.name, problem)
            raise
        return compiled.result()

    def _run(self, call: KernelCall, compiled: CompiledLaunch) -> None:
        engine, grid, runtime = compiled.engine, compiled.grid(), self.runtime
        launch = replace(
            self._describe(call, grid, compiled.constants()),
            engine=EngineKind.EMULATOR,
            cuda_arch=compiled.cuda_arch,
            allows_exact_run=engine.offers_exact_run,
            allows_dry_run=engine.offers_dry_run,
        )
        pointers = PointerArguments()
        args = compiled.arguments(pointers)
        self._check_devices(call, pointers)
        compiled.allocate_scratch(grid)
        if graph := self._graph_in_capture:
            graph.will_write(pointers.storages.values())
            replay = partial(_relaunch, type(call), call.function, grid)
            graph.add(call.name, users_line(), replay, (call.args, call.kwargs))
        resolve, options = memory.AddressResolver(self._resolved(pointers)), self._options()
        try:
            code = compiled.code
            if self.inspector:
                options = self.inspector(launch, engine, code, options)
            with failures_as_unsupported():
                stats = engine.run(code, grid, args, resolve, options)
            launch = replace(
                launch,
                bounds_checked=stats.bounds_checked,
                races_checked=stats.races_checked,
                lines=code.lines,
                lines_reached=stats.lines_reached,
                call_lines=stats.call_lines,
                modelled_dots=stats.modelled_dots,
                atomics=stats.atomics,
                integers=compiled.integers(),
            )
        finally:
            if self._keeps_launches:
                self.launches.append(launch)
        self._take_remarks(stats)
        if runtime:
            runtime.did(call.name, list(uses_of(options, pointers.storages)))

    @property
    def _graph_in_capture(self) -> Recording | None:
        return self.runtime.recording if self.runtime else None

    def _check_devices(self, call: KernelCall, pointers: "PointerArguments") -> None:
        if self.runtime and (fault := misplaced(self.runtime, call.name, pointers.tensors)):
            if fault.kind not in self.waived:
                raise fault
            self.report(fault)

    def _options(self) -> LaunchOptions:
        """While a graph is captured, all faults are waived: its replay will show them."""
        follows_streams = bool(self.runtime and self.runtime.timeline)
        return LaunchOptions(
            waived=frozenset(Kind if self._graph_in_capture else self.waived),
            multiprocessors=self.gpu.multiprocessors,
            exact_dot=self._emulation.exact_dot,
            ideal_dot=self._emulation.ideal_dot,
            shuffle=self._emulation.shuffle,
            writes=[] if follows_streams else None,
            reads=[] if follows_streams else None,
        )

    def _take_remarks(self, stats: LaunchStats) -> None:
        self.gaps += stats.gaps
        if Kind.RACE not in self.waived:
            self.gaps += stats.race_gaps
        for sentence in stats.notes:
            self.note(sentence)
        if not self._graph_in_capture:
            for fault in stats.waived:
                self.report(fault)

    def _resolved(self, pointers: "PointerArguments") -> memory.BufferMaker:
        """Make the buffers of storages that a kernel reaches through a table of addresses."""

        def buffer_of(storage: torch.UntypedStorage) -> Buffer:
            pointers.storages[storage.data_ptr()] = storage
            if graph := self._graph_in_capture:
                graph.will_write([storage])
            return memory.buffer_of(storage)

        return buffer_of


def _relaunch(
    call_type: type[KernelCall], function: Any, grid: Grid, /, *args: Any, **kwargs: Any
) -> None:
    current().launch(call_type(function, grid, args, kwargs, warmup=False))


class PointerArguments:
    """Makes the pointer arguments of one launch. Views of one storage share a buffer."""

    def __init__(self, buffer_of: memory.BufferMaker = memory.buffer_of) -> None:
        self._buffer_of = buffer_of
        self._buffers: dict[torch.UntypedStorage, Buffer] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.storages: dict[int, torch.UntypedStorage] = {}  # by address

    def __call__(self, name: str, tensor: Any) -> Argument:
        if not isinstance(tensor, torch.Tensor):
            return int(tensor.data_ptr())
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
