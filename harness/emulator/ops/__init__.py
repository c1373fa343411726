"""What each operation of the IR computes, grouped by subject. Importing one fills the table."""

from kernelgauge.emulator.ops import (
    dot,
    floats,
    integers,
    libdevice,
    pointers,
    ptx,
    reductions,
    shapes,
)
from kernelgauge.emulator.ops.table import BUILDERS

__all__ = [
    "BUILDERS",
    "dot",
    "floats",
    "integers",
    "libdevice",
    "pointers",
    "ptx",
    "reductions",
    "shapes",
]
