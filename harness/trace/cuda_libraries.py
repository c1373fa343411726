"""Find the CUDA extensions that a process has loaded. On a GPU, no hook sees their launches."""

import re
from pathlib import Path
from typing import Final

from kernelgauge.bridge.cuda.prebuilt import holds_kernels
from kernelgauge.model.places import Owner, owner_of

_SHARED_LIBRARY: Final = re.compile(r" (/.*\.so[.\d]*)$", re.MULTILINE)
_NVIDIAS: Final = re.compile(r"lib(cu(da|blas|dnn|fft|file|pti|rand|solver|sparse)|nccl|npp|nv)")


def loaded_cuda_libraries() -> list[Path]:
    """Those of torch, Triton and NVIDIA are left out: their kernels are not under test."""
    found = []
    for name in sorted(set(_SHARED_LIBRARY.findall(Path("/proc/self/maps").read_text()))):
        library = Path(name)
        if owner_of(name) is Owner.USER and not _NVIDIAS.match(library.name):
            if holds_kernels(library):
                found.append(library)
    return found
