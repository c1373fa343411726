"""All that the card uses of kernelgauge's insides: its binder, and its emulator with no checks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from triton import knobs

from kernelgauge.bridge.triton import binding
from kernelgauge.bridge.triton.assembly import LaunchCompiler
from kernelgauge.bridge.triton.fit import require_fit
from kernelgauge.bridge.triton.launch import TritonCall
from kernelgauge.bridge.triton.stand_in import CompiledStandIn
from kernelgauge.engines import ttir
from kernelgauge.engines.core.records import Buffer, LaunchOptions, Touched
from kernelgauge.engines.ttir.engine import load
from kernelgauge.engines.ttir.ops import table
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Kind
from kernelgauge.model.gpus import CUDA_GRID, find_gpu

_GPU = find_gpu("h100")
_CORES = ttir.TensorCores(_GPU.capability, False)
# Only these faults stop a kernel on a card. The values are those of cudaError_t.
_CODES = {Kind.OUT_OF_BOUNDS: 700, Kind.HANG: 702, Kind.DEVICE_ASSERT: 710, Kind.MISALIGNED: 716}
_DIVISIONS = ("arith.divsi", "arith.divui", "arith.remsi", "arith.remui")
_BYTES_PER_PROGRAM = 1  # Of two configs that move the same bytes, fewer programs are faster.


@dataclass(frozen=True)
class Heap:
    address: int
    data: np.ndarray


@dataclass
class DeviceFault(Exception):
    code: int
    printed: str


@table.builds("card.division")
def _division(op: Any) -> Callable[..., np.ndarray]:
    """A divisor of zero gives a word of ones. The emulator's 0 is what a kernel might rely on."""
    original = replace(op, name=op.attributes["card.name"])
    divide = table.BUILDERS[original.name](original)
    return lambda dividend, divisor: np.where(divisor == 0, -1, divide(dividend, divisor))


@lru_cache(maxsize=512)
def _prepare(text: str) -> ttir.Kernel:
    module = load(text, CUDA_GRID).copy_of_module()
    for function in module.functions.values():
        for op in function.walk():
            if op.name in _DIVISIONS:
                op.attributes["card.name"], op.name = op.name, "card.division"
    return ttir.Kernel(module, _CORES)


@dataclass(frozen=True)
class KernelCode:
    """A graph keeps this, so it holds no tensor."""

    text: str
    debug: bool

    def run(self, grid: Sequence[int], arguments: list[Any], heaps: list[Heap]) -> int:
        """Return the bytes moved. Each heap is one buffer, so only an access beyond it faults."""
        buffers = [Buffer(heap.address, len(heap.data), heap.data, False) for heap in heaps]

        def resolve(address: int) -> Buffer | None:
            for buffer in buffers:
                if 0 <= address - buffer.address < buffer.nbytes:
                    return buffer
            return None

        waived = set(Kind) - set(_CODES)
        if not self.debug:
            waived.add(Kind.DEVICE_ASSERT)
        touched: list[Touched] = []
        options = LaunchOptions(
            audits=False,
            waived=frozenset(waived),
            multiprocessors=_GPU.multiprocessors,
            reads=touched,
            writes=touched,
        )
        try:
            kernel = _prepare(self.text)
            ttir.launch(kernel, grid, arguments, resolve, options)
        except KernelFault as fault:
            printed = str(fault) if fault.kind is Kind.DEVICE_ASSERT else ""
            raise DeviceFault(_CODES[fault.kind], printed) from None
        except Unsupported as error:
            raise NotImplementedError(f"the stand-in card cannot run this: {error}") from None
        moved = sum(len(runs.starts) * runs.length * runs.itemsize for runs in touched)
        return moved + int(np.prod(grid)) * _BYTES_PER_PROGRAM


class EmulatedKernel(CompiledStandIn):
    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any], warmup: bool) -> None:
        call = TritonCall(function, None, args, kwargs, warmup)
        try:
            self.named, specialization = binding.bind(call, _GPU)
            compiler = LaunchCompiler(call, _GPU, specialization.lowered.text)
            if not warmup:
                require_fit(specialization, compiler, _GPU)
        except KernelFault as fault:
            raise RuntimeError(str(fault)) from None
        except Unsupported as error:
            raise NotImplementedError(f"the stand-in card cannot run this: {error}") from None
        super().__init__(call, specialization, compiler)
        self.source, self.options = function, self._options
        self.descriptors_made = specialization.lowered.descriptors_made
        debug = kwargs.get("debug", function.debug) or knobs.runtime.debug
        self.code = KernelCode(specialization.lowered.text, bool(debug))

    def resolve_grid(self, grid: Any) -> Sequence[int]:
        return binding.grid_of(grid, self.named)

    def flatten(self, address_of: Callable[[str, Any], int]) -> list[Any]:
        return binding.flatten(self._specialization.types, self.named, address_of)
