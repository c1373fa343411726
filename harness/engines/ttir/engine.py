"""The emulator as an `Engine`, and the kernels that it has prepared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Final

from kernelgauge.engines.core.bit_casts import BitCasts
from kernelgauge.engines.core.engine import Engine, failures_as_unsupported
from kernelgauge.engines.core.records import (
    Argument,
    Grid,
    LaunchOptions,
    LaunchStats,
    Reach,
    Resolver,
    Survey,
)
from kernelgauge.engines.core.sites import RoundingSite
from kernelgauge.engines.ttir import dry, exact, ir, launcher, non_finite
from kernelgauge.engines.ttir.compiler import Compiler
from kernelgauge.engines.ttir.kernel import Kernel
from kernelgauge.engines.ttir.ops.tensor_cores import TensorCores
from kernelgauge.model.gpus import CUDA_GRID, Gpu, GridLimits

# A check meets a few hundred specialisations of an op; a prepared kernel takes up to a megabyte.
_PREPARED_KERNELS: Final = 512


@lru_cache(_PREPARED_KERNELS)
def load(text: str, limits: GridLimits) -> Kernel:
    """The kernel of this TTIR, in MLIR's generic form, for a card with these limits."""
    with failures_as_unsupported():
        if limits == CUDA_GRID:
            return Kernel(ir.parse(text))
        return Kernel(load(text, CUDA_GRID).copy_of_module(), grid_limits=limits)


@lru_cache(_PREPARED_KERNELS)
def _on_tensor_cores(kernel: Kernel, cores: TensorCores) -> Kernel:
    return Kernel(kernel.copy_of_module(), cores, kernel.grid_limits)


@lru_cache(_PREPARED_KERNELS)
def _widened(
    kernel: Kernel, with_sites: bool
) -> tuple[Kernel, frozenset[RoundingSite], exact.CurrentRun]:
    module, run = kernel.copy_of_module(), exact.CurrentRun()
    sites = exact.widen_module(module, run, with_sites=with_sites)
    return Kernel(module, grid_limits=kernel.grid_limits), sites, run


@dataclass(frozen=True)
class TtirEngine(Engine[Kernel]):
    gpu: Gpu
    compiler: Compiler | None = None  # of one launch, to confirm races between its threads

    offers_exact_run = True
    offers_dry_run = True
    offers_observer = True

    def run(
        self,
        code: Kernel,
        grid: Grid,
        args: Sequence[Argument],
        resolve: Resolver,
        options: LaunchOptions,
    ) -> LaunchStats:
        cores = TensorCores(self.gpu.capability, options.exact_dot)
        # Most kernels have no product that the cores would take over, and are prepared only once.
        if not options.ideal_dot and any(map(cores.computes, code.dots)):
            code = _on_tensor_cores(code, cores)
        stats = launcher.launch(code, grid, args, resolve, options, self.compiler)
        if options.exact_dot and stats.modelled_dots and not cores.gives_the_cards_bits:
            gap = (
                f"The last bits of tl.dot in {code.name} were not checked: the matrix cores "
                f"of the {self.gpu.name} are not modelled bit for bit"
            )
            return replace(stats, gaps=(gap,))
        return stats

    def run_exactly(
        self,
        code: Kernel,
        grid: Grid,
        args: Sequence[Argument],
        resolve: Resolver,
        options: LaunchOptions,
        casts: BitCasts,
    ) -> frozenset[RoundingSite]:
        widened, sites, run = _widened(code, casts.rounder is not None)
        with run.using(casts):
            launcher.launch(widened, grid, args, resolve, options)
        return sites

    def survey(
        self, code: Kernel, grid: Grid, args: Sequence[Argument], resolve: Resolver
    ) -> Survey:
        return dry.survey(code, grid, args, resolve)

    def reach(self, code: Kernel, grid: Grid, args: Sequence[Argument], resolve: Resolver) -> Reach:
        return dry.reach(code, grid, args, resolve)

    def follow_non_finite(
        self,
        code: Kernel,
        grid: Grid,
        args: Sequence[Argument],
        resolve: Resolver,
        options: LaunchOptions,
        near: float,
    ) -> bool:
        return non_finite.follow_non_finite(code, grid, args, resolve, options, near)
