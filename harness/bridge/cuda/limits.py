"""The launches that a card refuses, and how many blocks it holds at once."""

import math
from dataclasses import dataclass
from typing import Final

from kernelgauge.engines.core.records import Grid
from kernelgauge.engines.ptx import PtxKernel
from kernelgauge.model import gpus
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind
from kernelgauge.model.gpus import Gpu

_LARGEST_BLOCK: Final = (1024, 1024, 64)
_SHARED_GRANULE: Final = 128  # bytes


@dataclass(frozen=True)
class BlockShape:
    threads: tuple[int, int, int]
    dynamic_shared_bytes: int
    opted_in_bytes: int | None  # from cudaFuncSetAttribute, if that was called for the kernel
    is_cooperative: bool


def most_threads(kernel: PtxKernel) -> int:
    return min(kernel.max_threads or gpus.THREADS_PER_BLOCK, gpus.THREADS_PER_BLOCK)


def most_dynamic_shared_bytes(kernel: PtxKernel, opted_in_bytes: int | None) -> int:
    if opted_in_bytes is not None:
        return opted_in_bytes
    return gpus.STATIC_SHARED_PER_BLOCK - kernel.static_shared_bytes


def blocks_per_multiprocessor(gpu: Gpu) -> int:
    return gpus.PROGRAMS_PER_MULTIPROCESSOR * gpu.threads_per_multiprocessor // 2048


def resident_blocks(kernel: PtxKernel, threads: int, dynamic_shared_bytes: int, gpu: Gpu) -> int:
    """On one multiprocessor. Registers are not counted, so a card may hold fewer."""
    if not 0 < threads <= most_threads(kernel):
        return 0
    reserved = gpu.shared_per_multiprocessor - gpu.shared_per_block
    shared = kernel.static_shared_bytes + dynamic_shared_bytes + reserved
    return min(
        blocks_per_multiprocessor(gpu),
        gpu.threads_per_multiprocessor // (threads + -threads % gpu.warp_size),
        gpu.shared_per_multiprocessor // (shared + -shared % _SHARED_GRANULE),
    )


def require_launchable(kernel: PtxKernel, grid: Grid, block: BlockShape, gpu: Gpu) -> None:
    reasons = {
        Kind.GRID_LIMIT: _wrong_grid(grid) or _wrong_block(kernel, block.threads),
        Kind.COMPILE: _too_much_shared_memory(kernel, block, gpu),
    }
    if block.is_cooperative and not any(reasons.values()):
        reasons[Kind.GRID_LIMIT] = _too_many_to_cooperate(kernel, grid, block, gpu)
    for kind, reason in reasons.items():
        if reason is not None:
            message = f"the GPU refuses the launch of {kernel.name}, so it does not run: {reason}"
            raise KernelFault(kind, message, kernel.source)


def _wrong_grid(grid: Grid) -> str | None:
    if 0 in grid:
        return f"its grid {grid} is empty. Return early if there is no work"
    for axis, blocks, most in zip("xyz", grid, gpus.CUDA_GRID.programs, strict=True):
        if blocks > most:
            return f"its grid has {blocks:,} blocks along {axis}, and the limit is {most:,}"
    return None


def _wrong_block(kernel: PtxKernel, threads: tuple[int, int, int]) -> str | None:
    count = math.prod(threads)
    if count == 0:
        return f"its block {threads} has no threads"
    if count > gpus.THREADS_PER_BLOCK:
        return f"its block has {count:,} threads, and the limit is {gpus.THREADS_PER_BLOCK:,}"
    for axis, size, most in zip("xyz", threads, _LARGEST_BLOCK, strict=True):
        if size > most:
            return f"its block has {size:,} threads along {axis}, and the limit is {most:,}"
    if count > most_threads(kernel):
        return (
            f"its block has {count:,} threads, and __launch_bounds__ allows {kernel.max_threads:,}"
        )
    if kernel.required_threads not in (None, threads):
        return f"its block is {threads}, and the kernel requires {kernel.required_threads}"
    return None


def _too_much_shared_memory(kernel: PtxKernel, block: BlockShape, gpu: Gpu) -> str | None:
    asked, static = block.dynamic_shared_bytes, kernel.static_shared_bytes
    if static > gpus.STATIC_SHARED_PER_BLOCK:
        limit = gpus.STATIC_SHARED_PER_BLOCK
        return f"it has {static:,} bytes of static shared memory, and the limit is {limit:,}"
    if asked + static > gpu.shared_per_block:
        limit = gpu.shared_per_block
        return (
            f"it needs {asked + static:,} bytes of shared memory, and an {gpu.name} has {limit:,}"
        )
    allowed = most_dynamic_shared_bytes(kernel, block.opted_in_bytes)
    if asked > allowed:
        return (
            f"it asks for {asked:,} bytes of dynamic shared memory, and may have {allowed:,}. "
            "Raise that with cudaFuncSetAttribute and cudaFuncAttributeMaxDynamicSharedMemorySize"
        )
    return None


def _too_many_to_cooperate(
    kernel: PtxKernel, grid: Grid, block: BlockShape, gpu: Gpu
) -> str | None:
    resident = resident_blocks(kernel, math.prod(block.threads), block.dynamic_shared_bytes, gpu)
    most = resident * gpu.multiprocessors
    if math.prod(grid) > most:
        return f"it is cooperative, and only {most:,} of its {math.prod(grid):,} blocks fit at once"
    return None
