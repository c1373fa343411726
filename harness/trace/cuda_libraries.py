"""Find the CUDA extensions that a process has loaded. On a GPU, no hook sees their launches."""

import contextlib
import re
from pathlib import Path
from typing import Final

from kernelgauge.model.places import Owner, owner_of

_SHARED_LIBRARY: Final = re.compile(r" (/.*\.so[.\d]*)$", re.MULTILINE)
_NVIDIAS: Final = re.compile(r"lib(cu(da|blas|dnn|fft|file|pti|rand|solver|sparse)|nccl|npp|nv)")
_DEVICE_CODE: Final = b"\0.nv_fatbin\0"
_TAIL_BYTES: Final = 1 << 20  # The names of a library's sections lie near its end.


def _has_device_code(library: Path) -> bool:
    with contextlib.suppress(OSError), library.open("rb") as file:
        file.seek(max(library.stat().st_size - _TAIL_BYTES, 0))
        return _DEVICE_CODE in file.read()
    return False


def loaded_cuda_libraries() -> list[Path]:
    """Those of torch, Triton and NVIDIA are left out: their kernels are not under test."""
    found = []
    for name in sorted(set(_SHARED_LIBRARY.findall(Path("/proc/self/maps").read_text()))):
        library = Path(name)
        if owner_of(name) is Owner.USER and not _NVIDIAS.match(library.name):
            if _has_device_code(library):
                found.append(library)
    return found
