"""Runs Triton's IR on numpy arrays, with every memory access checked."""

from kernelgauge.engines.ttir.dry import reach, survey
from kernelgauge.engines.ttir.kernel import Kernel
from kernelgauge.engines.ttir.launcher import launch
from kernelgauge.engines.ttir.ops.tensor_cores import TensorCores
from kernelgauge.engines.ttir.records import (
    UNWRITTEN,
    Argument,
    Buffer,
    Grid,
    LaunchOptions,
    LaunchStats,
    Pointer,
    Reach,
    Resolver,
    Survey,
    Touched,
    Traffic,
)

__all__ = [
    "UNWRITTEN",
    "Argument",
    "Buffer",
    "Grid",
    "Kernel",
    "LaunchOptions",
    "LaunchStats",
    "Pointer",
    "Reach",
    "Resolver",
    "Survey",
    "TensorCores",
    "Touched",
    "Traffic",
    "launch",
    "reach",
    "survey",
]
