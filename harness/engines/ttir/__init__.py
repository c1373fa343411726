"""The emulator: it runs Triton's IR on NumPy arrays, with every memory access checked."""

from kernelgauge.engines.ttir.dry import reach, survey
from kernelgauge.engines.ttir.kernel import Kernel
from kernelgauge.engines.ttir.launcher import launch
from kernelgauge.engines.ttir.ops.tensor_cores import TensorCores

__all__ = ["Kernel", "TensorCores", "launch", "reach", "survey"]
