"""Find nvcc and CUDA's headers, on the machine or among the packages of the `cuda` extra."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from kernelgauge.engines.core.native import cache_folder, digest_of, find_compiler, made_once
from kernelgauge.model.errors import Unsupported

_OLDEST_VERSION: Final = (12, 0)  # the first that knows C++20, as torch's headers need
_SYSTEM_INCLUDE: Final = Path("/usr/include")
# A build of torch for the CPU has all of torch's CUDA headers but this one.
_TORCHS_CONFIGURATION: Final = "c10/cuda/impl/cuda_cmake_macros.h"


@dataclass(frozen=True)
class Toolkit:
    root: Path  # what CUDA_HOME would name
    nvcc: Path
    include: Path
    libdevice: Path
    version: tuple[int, int]
    identity: str  # all that `nvcc --version` prints

    @property
    def ptxas(self) -> Path:
        return self.nvcc.with_name("ptxas")


def _installed_by_pip() -> list[Path]:
    """NVIDIA's wheels for CUDA 13 share the folder `nvidia/cu13`."""
    return [root for entry in sys.path for root in sorted(Path(entry).glob("nvidia/cu[0-9]*"))]


def _candidates() -> Iterator[Path]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if os.environ.get(variable):
            yield Path(os.environ[variable], "bin", "nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    for root in (*_installed_by_pip(), Path("/usr/local/cuda")):
        yield root / "bin" / "nvcc"


@functools.cache
def _toolkit_of(nvcc: Path, compiler: str) -> Toolkit | None:
    """The program may be a link or a script, so nvcc itself is asked where its files are."""
    ask = functools.partial(subprocess.run, capture_output=True, text=True, errors="replace")
    try:
        identity = ask([nvcc, "--version"]).stdout
        plan = ask([nvcc, "--dryrun", "-ccbin", compiler, "-E", "any.cu"]).stderr
    except OSError:
        return None
    release = re.search(r"release (\d+)\.(\d+)", identity)
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)", plan, re.MULTILINE))
    if release is None or not {"_HERE_", "NVVMIR_LIBRARY_DIR"} <= settings.keys():
        return None
    programs = Path(settings["_HERE_"]).resolve()
    named = re.findall(r'"-I([^"]+)"', settings.get("INCLUDES", ""))
    version = int(release[1]), int(release[2])
    for include in (*map(Path, named), programs.parent / "include", _SYSTEM_INCLUDE):
        if version >= _OLDEST_VERSION and (include / "cuda_runtime.h").exists():
            libdevice = Path(settings["NVVMIR_LIBRARY_DIR"], "libdevice.10.bc")
            nvcc = programs / "nvcc"
            return Toolkit(programs.parent, nvcc, include.resolve(), libdevice, version, identity)
    return None


def find_toolkit() -> Toolkit:
    """The first that works: in `CUDA_HOME`, on PATH, from pip, or in `/usr/local/cuda`."""
    compiler = find_compiler()[-1]
    for nvcc in _candidates():
        if toolkit := _toolkit_of(nvcc, compiler):
            return toolkit
    raise Unsupported(
        f"CUDA C++ is checked on a CPU with the help of nvcc {_OLDEST_VERSION[0]} or later, and "
        'none was found: install kernelgauge\'s `cuda` extra (pip install ".[cuda]"), or set '
        "CUDA_HOME"
    )


def _stand_in_headers() -> Path:
    """They are copied to the cache, so that every install of the package shares its builds."""
    headers = sorted(Path(__file__).with_name("headers").glob("*.h"))
    files = {header.name: header.read_text() for header in headers} | {_TORCHS_CONFIGURATION: ""}

    def write(folder: Path) -> None:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    return made_once(cache_folder("cuda") / f"include-{digest_of(repr(files))}", write)


def include_folders() -> list[Path]:
    """The toolkit's headers, those of CUDA's libraries from pip, and stand-ins for the rest."""
    toolkit = find_toolkit()
    same_version = f"cu{toolkit.version[0]}"
    from_pip = [root / "include" for root in _installed_by_pip() if root.name == same_version]
    folders = [toolkit.include, toolkit.include / "cccl", *from_pip, _stand_in_headers()]
    folders = [folder.resolve() for folder in folders if folder.is_dir()]
    # To name the system's own folder would break the standard library's `#include_next`.
    return [folder for folder in dict.fromkeys(folders) if folder != _SYSTEM_INCLUDE]
