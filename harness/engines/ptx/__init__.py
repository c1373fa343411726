"""The engine that runs PTX: Python parses, decodes and words the faults, and C++ interprets."""

from kernelgauge.engines.ptx.engine import PtxEngine
from kernelgauge.engines.ptx.kernel import PtxKernel, PtxModule

__all__ = ["PtxEngine", "PtxKernel", "PtxModule"]
