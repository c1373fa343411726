"""What each operation of the IR computes, grouped by subject. Importing one fills the table."""

from kernelgauge.engines.ttir.ops import (
    dot,
    floats,
    integers,
    libdevice,
    pointers,
    ptx,
    reductions,
    shapes,
)
from kernelgauge.engines.ttir.ops.table import BUILDERS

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
