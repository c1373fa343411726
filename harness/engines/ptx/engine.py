"""The PTX machine as an `Engine`."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelgauge.engines.core.bit_casts import BitCasts
from kernelgauge.engines.core.engine import Engine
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
from kernelgauge.engines.ptx import dry, exact, launcher
from kernelgauge.engines.ptx.kernel import PtxKernel
from kernelgauge.engines.ptx.shapes import LaunchShape


@dataclass(frozen=True)
class PtxEngine(Engine[PtxKernel]):
    """It is made for each launch.

    The arguments are one value for each parameter. Further pointers may follow them: the tensors
    whose addresses are hidden in structs, or are given as bytes.
    """

    block: tuple[int, int, int]
    dynamic_shared_bytes: int = 0
    cooperative: bool = False

    offers_exact_run = True
    offers_dry_run = True

    @property
    def block_sizes(self) -> tuple[int, ...]:
        return (*self.block, self.dynamic_shared_bytes)

    def shape(self, grid: Grid) -> LaunchShape:
        return LaunchShape(grid, self.block, self.dynamic_shared_bytes, self.cooperative)

    def run(
        self,
        code: PtxKernel,
        grid: Grid,
        args: Sequence[Argument],
        resolve: Resolver,
        options: LaunchOptions,
    ) -> LaunchStats:
        return launcher.launch(code, self.shape(grid), args, resolve, options).stats

    def run_exactly(
        self,
        code: PtxKernel,
        grid: Grid,
        args: Sequence[Argument],
        resolve: Resolver,
        options: LaunchOptions,
        casts: BitCasts,
    ) -> frozenset[RoundingSite]:
        return exact.run_exactly(code, self.shape(grid), args, resolve, options, casts)

    def survey(
        self, code: PtxKernel, grid: Grid, args: Sequence[Argument], resolve: Resolver
    ) -> Survey:
        return dry.survey(code, self.shape(grid), args, resolve)

    def reach(
        self, code: PtxKernel, grid: Grid, args: Sequence[Argument], resolve: Resolver
    ) -> Reach:
        return dry.reach(code, self.shape(grid), args, resolve)
