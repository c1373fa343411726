"""A launch of CUDA C++, as the launch modes take it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

from kernelgauge.bridge.cuda.limits import BlockShape, require_launchable
from kernelgauge.bridge.cuda.relocations import ADDRESS, Relocation
from kernelgauge.bridge.cuda.target import CudaTargetKernel
from kernelgauge.bridge.front_end import (
    CompiledLaunch,
    KernelCall,
    LaunchListener,
    PointerMaker,
    UncompiledLaunch,
)
from kernelgauge.engines.core.records import (
    Argument,
    Buffer,
    Grid,
    LaunchOptions,
    LaunchStats,
    Pointer,
    Reach,
    Resolver,
    Survey,
)
from kernelgauge.engines.ptx import PtxEngine, PtxKernel
from kernelgauge.engines.ptx.dry.truncation import blaming_cut_sizes
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Kind
from kernelgauge.model.gpus import Gpu

_ACCESSES: Final = ("ld", "ldu", "st", "atom", "red", "cp")
_OWN_SPACES: Final = frozenset({"param", "local"})


@dataclass(frozen=True)
class OffLimits:
    """Memory of the process that a kernel cannot access."""

    addresses: range
    kind: Kind
    name: str
    reason: str  # a clause about it


@dataclass(frozen=True, eq=False)
class ConfiguredKernel:
    """All of a launch but its grid and its tensors."""

    kernel: PtxKernel
    cuda_arch: int
    block: BlockShape
    parameters: tuple[bytes, ...]
    relocations: tuple[Relocation, ...]
    off_limits: tuple[OffLimits, ...]


@functools.cache
def _touches_no_memory(kernel: PtxKernel) -> bool:
    """This is what is left of a kernel whose body is under `#if __CUDA_ARCH__ >= 900`."""
    statements = (step.statement for step in kernel.program.steps if step.statement)
    return not any(
        statement.opcode in _ACCESSES and _OWN_SPACES.isdisjoint(statement.modifiers)
        for statement in statements
    )


class CudaCall(KernelCall):
    """Its `function` is a `ConfiguredKernel`, and its keywords are the tensors that it is given."""

    @property
    def name(self) -> str:
        return str(self.function.kernel.name)

    def bind(self, gpu: Gpu) -> "CudaLaunch":
        if gpu.is_amd:
            raise Unsupported(f"{self.name} is CUDA C++, which is not emulated for an {gpu.name}")
        return CudaLaunch(self, gpu)

    def compile(self, gpu: Gpu) -> "CudaLaunch":
        return self.bind(gpu)

    def for_target(self, gpu: Gpu) -> CudaTargetKernel:
        kernel, block = self.bind(gpu).code, self.function.block
        return CudaTargetKernel(kernel, math.prod(block.threads), block.dynamic_shared_bytes, gpu)

    def do_host_work(self, gpu: Gpu) -> None:
        """The extension has done it."""

    def uncompiled_result(self) -> None:
        return None

    def run_on_gpu(self, listener: LaunchListener, *, with_assertions: bool) -> Any:
        raise Unsupported(f"{self.name} was built for the emulator, and cannot run on a GPU")


class CudaLaunch(CompiledLaunch, UncompiledLaunch):
    def __init__(self, call: CudaCall, gpu: Gpu) -> None:
        self._call, self._gpu = call, gpu
        self._configured: ConfiguredKernel = call.function
        block = self._configured.block
        self.engine = _GuardedEngine(
            block.threads,
            block.dynamic_shared_bytes,
            block.is_cooperative,
            configured=self._configured,
            gpu=gpu,
        )

    @property
    def code(self) -> PtxKernel:
        return self._configured.kernel

    @property
    def cuda_arch(self) -> int:
        return self._configured.cuda_arch

    def grid(self) -> Grid:
        return self._call.grid

    def arguments(self, pointer: PointerMaker) -> list[Argument]:
        """After those for the parameters follow the tensors that none of them is exactly."""
        made = {name: pointer(name, tensor) for name, tensor in self._call.kwargs.items()}
        parameters = [bytearray(data) for data in self._configured.parameters]
        whole: dict[int, str] = {}
        for relocation in self._configured.relocations:
            data, view = parameters[relocation.parameter], made[relocation.tensor]
            if len(data) == ADDRESS.size and not relocation.displacement:
                whole[relocation.parameter] = relocation.tensor
            elif isinstance(view, Pointer):
                address = view.buffer.address + view.offset + relocation.displacement
                ADDRESS.pack_into(data, relocation.offset, address)
        values = [
            made[whole[at]] if at in whole else bytes(data) for at, data in enumerate(parameters)
        ]
        return values + [view for name, view in made.items() if name not in whole.values()]

    def written_arguments(self) -> frozenset[int]:
        """Any of the tensors that follow the parameters may be."""
        count = len(self.arguments(lambda *_: None))
        return self.code.writes | frozenset(range(len(self._configured.parameters), count))

    def variant(self) -> str:
        return self._call.name

    def require_fit(self) -> None:
        require_launchable(self.code, self.grid(), self._configured.block, self._gpu)
        card_is_newer = 10 * self._gpu.capability > self.cuda_arch
        if card_is_newer and self._call.kwargs and _touches_no_memory(self.code):
            raise Unsupported(
                f"{self.code.name} does nothing where __CUDA_ARCH__ is {self.cuda_arch}, so it may "
                f"be meant for the {self._gpu.name} alone. With --gpu a100, the host code may pick "
                "another kernel",
                self.code.source,
            )

    def allocate_scratch(self, grid: Grid) -> None:
        """The extension allocates its own."""

    def result(self) -> None:
        return None


@dataclass(frozen=True, kw_only=True)
class _GuardedEngine(PtxEngine):
    """All memory is really the host's, so the engine is kept from that which a GPU cannot reach."""

    configured: ConfiguredKernel
    gpu: Gpu  # A dry run holds the launch to its limits.

    def run(
        self,
        code: PtxKernel,
        grid: Grid,
        args: Sequence[Argument],
        resolve: Resolver,
        options: LaunchOptions,
    ) -> LaunchStats:
        def guarded(address: int) -> Buffer | Pointer | None:
            for memory in self.configured.off_limits:
                if address in memory.addresses and memory.kind not in options.waived:
                    message = f"{code.name} accesses {memory.name}, which {memory.reason}"
                    raise KernelFault(memory.kind, message, argument=memory.name)
            return resolve(address)

        return super().run(code, grid, args, guarded, options)

    def _require_launchable(self, code: PtxKernel, grid: Grid, args: Sequence[Argument]) -> None:
        """Shared memory that grows with a size is a limit of that size, as the grid is."""
        with blaming_cut_sizes(code, args):
            try:
                require_launchable(code, grid, self.configured.block, self.gpu)
            except KernelFault as fault:
                raise KernelFault(Kind.GRID_LIMIT, fault.message, fault.source) from None

    def survey(
        self, code: PtxKernel, grid: Grid, args: Sequence[Argument], resolve: Resolver
    ) -> Survey:
        self._require_launchable(code, grid, args)
        return super().survey(code, grid, args, resolve)

    def reach(
        self, code: PtxKernel, grid: Grid, args: Sequence[Argument], resolve: Resolver
    ) -> Reach:
        self._require_launchable(code, grid, args)
        return super().reach(code, grid, args, resolve)
