"""A kernel's exact run: its IR with every float widened to float64.

Pointers keep their types, so addresses, bounds and pointer tables are as in the usual run. A load
or a store of floats goes to the buffer's float64 shadow. A store also rounds into the buffer.
"""

from kernelgauge.engines.ttir.exact.ops import CurrentRun
from kernelgauge.engines.ttir.exact.widen import widen_module

__all__ = ["CurrentRun", "widen_module"]
