"""Runs Triton's IR on numpy arrays, with every memory access checked."""

from kernelgauge.emulator.dry import survey
from kernelgauge.emulator.kernel import Kernel
from kernelgauge.emulator.launcher import launch
from kernelgauge.emulator.records import (
    UNWRITTEN,
    Argument,
    Buffer,
    Grid,
    LaunchStats,
    Pointer,
    Resolver,
    Survey,
    Traffic,
    Written,
)

__all__ = [
    "UNWRITTEN",
    "Argument",
    "Buffer",
    "Grid",
    "Kernel",
    "LaunchStats",
    "Pointer",
    "Resolver",
    "Survey",
    "Traffic",
    "Written",
    "launch",
    "survey",
]
