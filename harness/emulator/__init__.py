"""Runs Triton's IR on numpy arrays, with every memory access checked."""

from kernelgauge.emulator.dry import reach, survey
from kernelgauge.emulator.kernel import Kernel
from kernelgauge.emulator.launcher import launch
from kernelgauge.emulator.ops.tensor_cores import TensorCores
from kernelgauge.emulator.records import (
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
