from collections.abc import Sequence

from kernelgauge.emulator.kernel import Kernel
from kernelgauge.emulator.records import Argument, Grid, LaunchStats, Resolver
from kernelgauge.model.errors import Unsupported


def launch(
    kernel: Kernel, grid: Grid, args: Sequence[Argument], resolve: Resolver | None = None
) -> LaunchStats:
    raise Unsupported("the emulator cannot run kernels yet")
