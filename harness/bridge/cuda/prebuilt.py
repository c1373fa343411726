"""Keep the fake GPU's tensors from libraries that were built for a real one.

Their launches would fail unseen, and the result would look like the kernel's fault.
"""

import functools
import struct
from collections.abc import Callable, Mapping
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, Final

import torch

from kernelgauge.bridge.cuda.entries import Entries
from kernelgauge.bridge.cuda.views import named_tensors
from kernelgauge.bridge.launch_mode import cuda_is_faked, current
from kernelgauge.bridge.torch.fake_cuda.patching import Patch
from kernelgauge.bridge.torch.fake_cuda.placement import on_gpu
from kernelgauge.engines.core.native import cache_folder
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.places import is_users_file

# Of a 64-bit ELF file: its magic, where its sections' headers are, the size of one, and the number
# of the section that holds their names.
_ELF_HEADER: Final = struct.Struct("<5s35xQ10xH2xH")
_SECTION: Final = struct.Struct("<24xQQ")  # its offset and its size


def holds_kernels(library: Path) -> bool:
    try:
        with library.open("rb") as file:
            magic, table, entry_size, names = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size))
            if magic != b"\x7fELF\x02":
                return False
            file.seek(table + names * entry_size)
            offset, size = _SECTION.unpack(file.read(_SECTION.size))
            file.seek(offset)
            return b".nv_fatbin\0" in file.read(size)
    except (OSError, struct.error):
        return False  # Loading it will say what is wrong.


def is_built_for_the_emulator(library: Path) -> bool:
    return holds_kernels(library) and library.resolve().is_relative_to(cache_folder("cuda"))


def _is_prebuilt(library: Path) -> bool:
    is_candidate = is_users_file(str(library)) and holds_kernels(library)
    return is_candidate and not is_built_for_the_emulator(library)


def _refuse(library: Path, name: str, arguments: Mapping[str, Any], call: Callable[[], Any]) -> Any:
    if cuda_is_faked() and any(on_gpu(tensor) for _, tensor in named_tensors("", arguments)):
        message = (
            f"{name} is in {library.name}, a binary for real GPUs. The emulator needs its sources: "
            "load them with torch.utils.cpp_extension, or run beside their setup.py"
        )
        current().fail(Unsupported(message))
    return call()


def prebuilt_patches() -> list[Patch]:
    real_create, real_execute = ExtensionFileLoader.create_module, ExtensionFileLoader.exec_module
    real_load = type(torch.ops).load_library
    adopted: dict[Path, Entries] = {}

    def opened(path: str, load: Callable[[], Any]) -> Any:
        if not _is_prebuilt(library := Path(path)):
            return load()
        entries = adopted.setdefault(library, Entries(functools.partial(_refuse, library)))
        return entries.adopting(load)

    def create_module(loader: ExtensionFileLoader, spec: Any) -> Any:
        return opened(loader.path, lambda: real_create(loader, spec))

    def exec_module(loader: ExtensionFileLoader, module: ModuleType) -> None:
        def execute() -> ModuleType:
            real_execute(loader, module)
            return module

        opened(loader.path, execute)

    def load_library(operators: Any, path: Any) -> None:
        opened(path, lambda: real_load(operators, path))

    return [
        (ExtensionFileLoader, "create_module", create_module),
        (ExtensionFileLoader, "exec_module", exec_module),
        (type(torch.ops), "load_library", load_library),
    ]
