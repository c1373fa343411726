"""The sizes of a launch, and how many of its blocks a card holds at once."""

import math
from dataclasses import dataclass
from typing import Final

from kernelgauge.engines.core.records import Grid
from kernelgauge.engines.ptx.decode.steps import MOST_ARRAY_BYTES
from kernelgauge.engines.ptx.kernel import PtxKernel
from kernelgauge.model import gpus
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Kind

_MOST_BLOCKS: Final = (1 << 32) - 1
_NVIDIA_GPUS: Final = [gpu for gpu in gpus.GPUS.values() if gpu.amd_arch is None]
_MOST_THREADS: Final = max(gpu.threads_per_multiprocessor for gpu in _NVIDIA_GPUS)
_MOST_SHARED: Final = max(gpu.shared_per_multiprocessor for gpu in _NVIDIA_GPUS)


def coordinates(place: int, extents: Grid) -> Grid:
    """A block's or a thread's index along each axis, with x running fastest."""
    width, height, _ = extents
    return place % width, place // width % height, place // (width * height)


@dataclass(frozen=True)
class LaunchShape:
    grid: Grid
    block: Grid
    dynamic_shared_bytes: int = 0
    cooperative: bool = False

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    def blocks_per_multiprocessor(self, kernel: PtxKernel) -> int:
        """The most that any card could hold, if the kernel needed few registers."""
        threads = -(-math.prod(self.block) // 32) * 32
        shared = kernel.static_shared_bytes + self.dynamic_shared_bytes
        limits = (_MOST_THREADS // threads, _MOST_SHARED // max(shared, 1))
        return max(1, min(gpus.PROGRAMS_PER_MULTIPROCESSOR, *limits))

    def check(self, kernel: PtxKernel, multiprocessors: int) -> None:
        """Raise if no card would make the launch. A front end holds it to one card's own limits."""
        why = ""
        extents = zip(self.grid, gpus.CUDA_GRID.programs, strict=True)
        if min(self.block) < 1 or math.prod(self.block) > gpus.THREADS_PER_BLOCK:
            why = f"with blocks of {self.block} threads, but CUDA allows from 1 to 1,024 in all"
        elif any(not 0 <= extent <= limit for extent, limit in extents):
            why = f"on the grid {self.grid}, but CUDA allows at most {gpus.CUDA_GRID.programs}"
        elif not 0 <= self.dynamic_shared_bytes <= MOST_ARRAY_BYTES:
            why = f"with {self.dynamic_shared_bytes:,} bytes of shared memory, which no card has"
        elif self.cooperative:
            resident = multiprocessors * self.blocks_per_multiprocessor(kernel)
            if self.blocks > resident:
                why = (
                    f"cooperatively with {self.blocks:,} blocks, but the card holds at most "
                    f"{resident:,} of them at once"
                )
        if why:
            raise KernelFault(Kind.GRID_LIMIT, f"{kernel.name} is launched {why}", kernel.source)
        if self.blocks > _MOST_BLOCKS:
            raise Unsupported(f"{kernel.name} is launched on too many blocks to emulate")
