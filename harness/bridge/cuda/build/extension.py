"""Build a whole extension for the emulator, in the cache, where no real build can be harmed."""

import contextlib
import functools
import os
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import torch

from kernelgauge.bridge.cuda.build import flags
from kernelgauge.bridge.cuda.build.device_code import compile_cuda
from kernelgauge.bridge.cuda.build.host_code import compile_cpp
from kernelgauge.bridge.cuda.build.linking import link
from kernelgauge.bridge.cuda.build.records import RecordedUnit, UnitRecord, content_stamp
from kernelgauge.bridge.cuda.build.toolkit import find_toolkit, include_folders
from kernelgauge.bridge.cuda.build.tools import CompileFailure, compiler_slot, compilers_at_once
from kernelgauge.bridge.cuda.build.unit import Reader, Unit
from kernelgauge.engines.core.native import building, cache_folder, compiler_identity, find_compiler
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.native_sources import BUILD_EVENT, redirected

_TORCH: Final = Path(torch.__file__).resolve().parent
_KEPT_S: Final = 30 * 24 * 3600


@dataclass(frozen=True)
class Recipe:
    """What a user asked torch to build. The flags are the user's own, one word each."""

    name: str
    sources: Sequence[Path]
    folder: Path  # where relative paths in the flags start
    include_folders: Sequence[Path] = ()
    cpp_flags: Sequence[str] = ()
    nvcc_flags: Sequence[str] = ()
    link_flags: Sequence[str] = ()
    is_inline: bool = False


def _installed_folders() -> tuple[Path, ...]:
    python = Path(sysconfig.get_path("include", scheme="posix_prefix")).resolve()
    torchs = _TORCH / "include"
    return (torchs, torchs / "torch/csrc/api/include", *include_folders(), python)


@functools.cache
def _standard() -> str:
    """The flag for the version of C++ that this release of torch builds extensions with."""
    is_cpp20 = "-std=c++20" in (_TORCH / "utils" / "cpp_extension.py").read_text()
    return "-std=c++20" if is_cpp20 else "-std=c++17"


def _units(recipe: Recipe) -> list[Unit]:
    from torch.utils.cpp_extension import COMMON_NVCC_FLAGS

    if not recipe.sources:
        raise CompileFailure("it has no sources")
    installed = _installed_folders()
    common = [f"-DTORCH_EXTENSION_NAME={recipe.name}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
    sources = list(map(redirected, recipe.sources))
    root = os.path.commonpath([source.parent for source in sources])
    units = []
    for source in sources:
        is_cuda = source.suffix in (".cu", ".cuh")
        given = recipe.nvcc_flags if is_cuda else recipe.cpp_flags
        named_folders, others = flags.split_include_folders(given, recipe.folder)
        if is_cuda:
            chosen = [*common, *COMMON_NVCC_FLAGS, "-Xcompiler=-fPIC", *flags.for_nvcc(others)]
        else:
            chosen = [*common, "-fPIC", *flags.for_the_host(others)]
        if not any(flag.startswith(("-std", "--std")) for flag in chosen):
            chosen.append(_standard())
        folders = dict.fromkeys([*recipe.include_folders, *named_folders])
        users_folders = tuple(redirected(folder) for folder in folders if folder not in installed)
        newer = flags.newer_architecture(given) if is_cuda else None
        name = source.name if recipe.is_inline else str(source.relative_to(root))
        units.append(
            Unit(source, name, tuple(chosen), users_folders, installed, newer, recipe.is_inline)
        )
    return units


def _compile(name: str, reader: Reader) -> list[Path]:
    unit = reader.unit
    work = cache_folder("cuda", "work")
    with compiler_slot(), tempfile.TemporaryDirectory(dir=work) as folder:
        print(f"kernelgauge: compiling {unit.name} of {name} for the emulator", file=sys.stderr)
        return (compile_cuda if unit.is_cuda else compile_cpp)(reader, Path(folder))


def _forget_old_builds() -> None:
    """Whatever is still wanted is simply built again."""
    for kind in ("inline", "libraries", "objects", "units", "work"):
        for path in cache_folder("cuda", kind).iterdir():
            with contextlib.suppress(OSError):
                status = path.stat()
                if max(status.st_atime, status.st_mtime) < time.time() - _KEPT_S:
                    (shutil.rmtree if path.is_dir() else os.unlink)(path)


def _jobs() -> int:
    with contextlib.suppress(KeyError, ValueError):
        return max(1, int(os.environ["MAX_JOBS"]))
    return compilers_at_once()


def _announce(unit: Unit, record: UnitRecord) -> None:
    settings = [unit.name, *unit.flags, *map(str, unit.include_folders), content_stamp(unit.source)]
    sys.audit(BUILD_EVENT, " ".join(settings), list(record.users_files))


def _objects(recipe: Recipe) -> list[Path]:
    toolchain = find_toolkit().identity + compiler_identity(*find_compiler())
    # The CUDA sources take longest, and are the likeliest to have an error.
    units = sorted(_units(recipe), key=lambda unit: not unit.is_cuda)
    recorded = [RecordedUnit(unit, toolchain) for unit in units]

    def objects_of(unit: RecordedUnit) -> list[str]:
        record = unit.record(lambda reader: _compile(recipe.name, reader))
        _announce(unit.unit, record)
        if record.compile_error is not None:
            raise CompileFailure(record.compile_error)
        if record.refusal is not None:
            raise Unsupported(f"{unit.unit.name} cannot be emulated: {record.refusal}")
        return record.objects

    if all(unit.is_current for unit in recorded):
        return [Path(file) for unit in recorded for file in objects_of(unit)]
    _forget_old_builds()
    with building(), ThreadPoolExecutor(_jobs()) as pool:
        return [Path(file) for files in pool.map(objects_of, recorded) for file in files]


def build_extension(recipe: Recipe, runtime: Sequence[Path]) -> Path:
    """Return the library. `runtime` holds the stand-ins for CUDA's libraries."""
    try:
        objects = _objects(recipe)
        link_flags = flags.for_the_linker(recipe.link_flags, recipe.folder)
        return link(recipe.name, objects, runtime, _TORCH / "lib", link_flags)
    except CompileFailure as failure:
        raise CompileFailure(f"the extension {recipe.name} does not build:\n{failure}") from None
