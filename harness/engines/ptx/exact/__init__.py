"""A kernel's exact run: every float has a float64 shadow, and arithmetic is done on those.

`native/exact/` follows the shadows through the kernel, and applies the rounder at each site.
"""

from kernelgauge.engines.ptx.exact.launch import run_exactly

__all__ = ["run_exactly"]
