"""Builds the extension on first use, which must be inside a launch mode."""

import functools
from pathlib import Path

from torch.utils import cpp_extension

FOLDER = Path(__file__).parent


@functools.cache
def extension():
    sources = [str(FOLDER / name) for name in ("bindings.cpp", "faults.cu", "runtime.cu")]
    return cpp_extension.load("kernelgauge_front_end", sources)
