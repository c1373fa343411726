from collections.abc import Sequence

from kernelgauge.emulator.kernel import Kernel
from kernelgauge.emulator.records import Argument, Grid, Resolver, Survey
from kernelgauge.model.errors import Unsupported


def survey(
    kernel: Kernel, grid: Grid, args: Sequence[Argument], resolve: Resolver | None = None
) -> Survey:
    raise Unsupported("the emulator cannot survey launches yet")
