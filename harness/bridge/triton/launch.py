"""Triton's front end: a `kernel[grid](...)` in the form that launch modes take."""

import math
from collections.abc import Iterable
from typing import Any, Final

import torch
from triton.language import constexpr
from triton.runtime.jit import JITFunction, compute_cache_key

from kernelgauge.bridge.front_end import (
    BoundLaunch,
    CompiledLaunch,
    KernelCall,
    LaunchListener,
    PointerMaker,
    UncompiledLaunch,
)
from kernelgauge.bridge.triton import allocator, aot, binding, fit
from kernelgauge.bridge.triton.assembly import LaunchCompiler
from kernelgauge.bridge.triton.stand_in import CompiledStandIn
from kernelgauge.engines.core.engine import Code
from kernelgauge.engines.core.records import Argument, Grid
from kernelgauge.engines.ttir.engine import TtirEngine
from kernelgauge.model.gpus import Gpu

_real_run = JITFunction.run

_DESCRIPTOR_BYTES: Final = 128  # the size and the alignment of one TMA descriptor


class TritonCall(KernelCall):
    @property
    def name(self) -> str:
        return self.function.__name__

    def bind(self, gpu: Gpu) -> UncompiledLaunch:
        return UncompiledTriton(self, gpu)

    def compile(self, gpu: Gpu) -> CompiledLaunch:
        return CompiledTriton(self, gpu)

    def for_target(self, gpu: Gpu) -> aot.BoundKernel:
        return aot.specialize(self.function, self.args, self.kwargs, gpu)

    def compile_time_arguments(self) -> dict[str, str]:
        named = dict(zip(self.function.arg_names, self.args, strict=False)) | self.kwargs
        names = (param.name for param in self.function.params if param.is_constexpr)
        constants = {name: named[name] for name in names if name in named}
        # A caller can also make any argument a constexpr.
        constants |= {name: arg.value for name, arg in named.items() if isinstance(arg, constexpr)}
        return {name: repr(value) for name, value in constants.items()}

    def do_host_work(self, gpu: Gpu) -> None:
        binding.do_host_work(self, gpu)

    def uncompiled_result(self) -> CompiledStandIn:
        return CompiledStandIn(self)

    def run_on_gpu(self, listener: LaunchListener, *, with_assertions: bool) -> Any:
        def grid(named: dict[str, Any]) -> Grid:
            sizes = binding.grid_of(self.grid, named)
            listener(sizes, binding.constants_of(self.function, named))
            return sizes

        keywords = binding.with_assertions(self) if with_assertions else self.kwargs
        return _real_run(self.function, *self.args, grid=grid, warmup=self.warmup, **keywords)


class TritonLaunch(BoundLaunch):
    def __init__(self, call: KernelCall, named: dict[str, Any], types: Iterable[Any]) -> None:
        self._call, self._named, self._types = call, named, tuple(types)

    def grid(self) -> Grid:
        return binding.grid_of(self._call.grid, self._named)

    def arguments(self, pointer: PointerMaker) -> list[Argument]:
        def unwrapped(name: str, value: Any) -> Argument:
            base = getattr(value, "base", None)  # `triton.reinterpret` wraps a tensor
            return pointer(name, base if isinstance(base, torch.Tensor) else value)

        return binding.flatten(self._types, self._named, unwrapped, self._scalar)

    def _scalar(self, kind: str, value: Any) -> Argument:
        return value


class UncompiledTriton(TritonLaunch, UncompiledLaunch):
    def __init__(self, call: KernelCall, gpu: Gpu) -> None:
        named, self._specialization, self._options = binding.bind_exactly(call, gpu)
        super().__init__(call, named, (kind for kind, _ in self._specialization))
        self.engine = TtirEngine(gpu)

    def variant(self) -> str:
        return compute_cache_key({}, self._specialization, self._options)


class CompiledTriton(TritonLaunch, CompiledLaunch):
    def __init__(self, call: KernelCall, gpu: Gpu) -> None:
        named, self._specialization = binding.bind(call, gpu)
        super().__init__(call, named, self._specialization.types)
        self._gpu = gpu
        self._compiler = LaunchCompiler(call, gpu, self._specialization.lowered.text)
        self.engine = TtirEngine(gpu, self._compiler)

    @property
    def code(self) -> Code:
        return self._specialization.kernel

    def constants(self) -> dict[str, Any]:
        return binding.constants_of(self._call.function, self._named)

    def integers(self) -> dict[str, int]:
        return {name: value for name, value in self._named.items() if type(value) is int}

    def require_fit(self) -> None:
        fit.require_fit(self._specialization, self._compiler, self._gpu)

    def allocate_scratch(self, grid: Grid) -> None:
        """The emulator does not use it, but on a card with TMA a missing allocator is an error."""
        size = math.prod(grid) * self._specialization.lowered.descriptors_made * _DESCRIPTOR_BYTES
        if size > 0 and self._gpu.has_tma:
            allocator.allocate_scratch(self._call.name, size, _DESCRIPTOR_BYTES)

    def result(self) -> CompiledStandIn:
        return CompiledStandIn(self._call, self._specialization, self._compiler)
