"""Turn a declaration into cases, and a case into tensors."""

from kernelgauge.generate.build import build_workload
from kernelgauge.generate.copies import private_copy

__all__ = ["build_workload", "private_copy"]
