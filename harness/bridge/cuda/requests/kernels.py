"""Requests about kernels: their launches, their attributes and their modules' variables."""

import ctypes
import re
from typing import Final

from kernelgauge.bridge.cuda import limits
from kernelgauge.bridge.cuda.calls import ExtensionCall
from kernelgauge.bridge.cuda.fatbin import ptx_in
from kernelgauge.bridge.cuda.launch import ConfiguredKernel, CudaCall, OffLimits
from kernelgauge.bridge.cuda.relocations import find_tensors
from kernelgauge.bridge.cuda.requests.allocations import Allocations
from kernelgauge.bridge.cuda.requests.card import INVALID_VALUE, SUCCESS
from kernelgauge.bridge.cuda.requests.streams import StreamOrder
from kernelgauge.bridge.cuda.views import ViewExtent, extents_of
from kernelgauge.bridge.launch_mode import current
from kernelgauge.engines.ptx import PtxKernel, PtxModule
from kernelgauge.engines.ptx.names import variable_name
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.findings import Kind

_ON_THE_HOST: Final = "is a CPU tensor. Make it with the options of a GPU's tensor, or move it"
_FREED: Final = "has been freed. Keep it alive until the launch"


def _text_at(address: int) -> str:
    return ctypes.string_at(address).decode(errors="replace")


def _capability_of(module: PtxModule) -> int:
    return int(re.sub(r"\D", "", module.target))


def _off_limits(call: ExtensionCall, extents: list[ViewExtent]) -> tuple[OffLimits, ...]:
    on_host = [
        OffLimits(extent.storage, Kind.DEVICE, extent.view.name, _ON_THE_HOST)
        for extent in extents
        if not extent.view.is_reachable
    ]
    freed = [
        OffLimits(extent.storage, Kind.OUT_OF_BOUNDS, extent.view.name, _FREED)
        for extent in extents_of(call.freed)
    ]
    return (*on_host, *freed)


class KernelRequests:
    """A kernel is named by the addresses of its fatbin and of its mangled name."""

    def __init__(self, allocations: Allocations, order: StreamOrder) -> None:
        self._allocations, self._order = allocations, order
        self._modules: dict[int, PtxModule] = {}
        self._opted_in: dict[PtxKernel, int] = {}  # As on a card, this lasts for the process.

    def _module(self, fatbin: int, name: int) -> PtxModule:
        if not fatbin:
            raise Unsupported("it names a kernel or a variable that no extension has registered")
        if fatbin not in self._modules:
            self._modules[fatbin] = PtxModule(ptx_in(fatbin, _text_at(name)))
        return self._modules[fatbin]

    def _kernel(self, fatbin: int, name: int) -> PtxKernel:
        return self._module(fatbin, name).kernel(_text_at(name))

    def launch(self, call: ExtensionCall, fatbin: int, name: int, values: int, *shape: int) -> None:
        *sizes, shared_bytes, stream, is_cooperative = shape
        grid, threads = (sizes[0], sizes[1], sizes[2]), (sizes[3], sizes[4], sizes[5])
        kernel = self._kernel(fatbin, name)
        addresses = ctypes.cast(values, ctypes.POINTER(ctypes.c_void_p))
        parameters = tuple(
            ctypes.string_at(addresses[at], size) for at, size in enumerate(kernel.parameter_sizes)
        )
        extents = self._allocations.extents_in(call)
        reachable = [extent for extent in extents if extent.view.is_reachable]
        tensors, relocations = find_tensors(kernel, parameters, reachable)
        block = limits.BlockShape(
            threads, shared_bytes % 2**64, self._opted_in.get(kernel), bool(is_cooperative)
        )
        arch, off_limits = (
            10 * _capability_of(self._module(fatbin, name)),
            _off_limits(call, extents),
        )
        configured = ConfiguredKernel(kernel, arch, block, parameters, relocations, off_limits)
        with self._order.on(call, stream):
            current().launch(CudaCall(configured, grid, (), tensors, warmup=False))

    def allow_shared_memory(self, call: ExtensionCall, fatbin: int, name: int, size: int) -> int:
        kernel = self._kernel(fatbin, name)
        if not 0 <= size <= current().gpu.shared_per_block - kernel.static_shared_bytes:
            return INVALID_VALUE
        self._opted_in[kernel] = size
        return SUCCESS

    def describe_kernel(self, call: ExtensionCall, fatbin: int, name: int, answer: int) -> None:
        """Fill in `KernelFacts` of native/runtime/kernels.cpp."""
        kernel = self._kernel(fatbin, name)
        facts = (ctypes.c_int64 * 5).from_address(answer)
        facts[:] = [
            kernel.static_shared_bytes,
            limits.most_dynamic_shared_bytes(kernel, self._opted_in.get(kernel)),
            limits.most_threads(kernel),
            _capability_of(self._module(fatbin, name)),
            current().gpu.capability,
        ]

    def count_resident_blocks(
        self, call: ExtensionCall, fatbin: int, name: int, threads: int, shared_bytes: int
    ) -> int:
        kernel = self._kernel(fatbin, name)
        return limits.resident_blocks(kernel, threads, shared_bytes, current().gpu)

    def locate_variable(self, call: ExtensionCall, fatbin: int, name: int) -> int:
        data = self._module(fatbin, name).variable(_text_at(name))
        return self._allocations.add_variable(variable_name(_text_at(name)), data)
