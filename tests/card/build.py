"""Compile the stand-in card's library, once for each torch and each state of its source."""

import fcntl
import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
from pathlib import Path

_SOURCES = Path(__file__).resolve().parent / "device"
_FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]


class CannotBuild(Exception):
    pass


class TorchIsForGpus(CannotBuild):
    pass


def _find_torch() -> tuple[Path, str]:
    """Return torch's folder and its version, without the seconds that importing it takes."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise CannotBuild("torch is not installed for this Python")
    folder = Path(spec.origin).parent
    version = runpy.run_path(str(folder / "version.py"))
    if version.get("cuda") or version.get("hip"):
        raise TorchIsForGpus(
            f"torch {version['__version__']} is built for a GPU, and the stand-in card takes the "
            "place of that support. Install a CPU build of torch, or use a real card"
        )
    return folder, version["__version__"]


def _compile(torch: Path, library: Path) -> None:
    compiler = shutil.which("g++")
    if compiler is None:
        raise CannotBuild("the stand-in card is built with g++, which is not on PATH. Install it")
    partial = library.with_suffix(".partial")
    command = [compiler, *_FLAGS, "-isystem", str(torch / "include"), str(_SOURCES / "card.cpp")]
    # The library names no path to torch's own, so environments with the same torch can share it.
    command += [f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python", "-o", str(partial)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise CannotBuild(f"g++ could not build the stand-in card:\n{result.stderr}")
    partial.replace(library)


def built_library() -> Path:
    torch, version = _find_torch()
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve()
    library = cache / "kernelgauge-card" / f"torch-{version}-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(torch, library)
    return library
