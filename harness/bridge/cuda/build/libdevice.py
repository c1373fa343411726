"""Give nvcc the copy of its libdevice whose transcendental functions stay calls."""

from pathlib import Path

from kernelgauge.bridge.cuda.build.toolkit import find_toolkit
from kernelgauge.bridge.libdevice import renamed_copy


def renamed_library() -> Path:
    return renamed_copy(find_toolkit().libdevice)


def call_flags() -> list[str]:
    """The flags for nvcc, which hands them to a shell. They are not documented."""
    return ["-Xcicc", "-nvvmir-library", "-Xcicc", f'"{renamed_library()}"']
