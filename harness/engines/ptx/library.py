"""Builds and loads the native machine."""

import ctypes
import functools
import re
from ctypes import POINTER, c_bool, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Final

from kernelgauge.engines.core.native import build_library
from kernelgauge.engines.ptx.records import LaunchOutcome, LaunchSetup, StorageLayout

_FLAGS: Final = (
    *("-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *("-fwrapv", "-fvisibility=hidden"),
)
_VECTOR_FEATURES: Final = ("avx2", "fma", "f16c", "bmi1", "bmi2", "popcnt")
_LONGEST_NAME: Final = 1 << 16


def _vector_flags() -> list[str]:
    """These change only the speed. They are part of a build's key, so a cache can be shared."""
    try:
        with Path("/proc/cpuinfo").open() as lines:
            features = next((line for line in lines if line.startswith("flags")), "").split()
    except OSError:
        return []
    if all(feature in features for feature in _VECTOR_FEATURES):
        return [f"-m{feature.removesuffix('1')}" for feature in _VECTOR_FEATURES]
    return []


def _included_by_units(folder: Path) -> list[Path]:
    """The sources that are compiled as parts of a larger unit."""
    text = "".join(unit.read_text() for unit in sorted(folder.glob("units/*.cpp")))
    return [folder / name for name in re.findall(r'#include "\.\./(.+)"', text)]


@functools.cache
def native_machine() -> ctypes.CDLL:
    folder = Path(__file__).parent / "native"
    included = _included_by_units(folder)
    sources = [source for source in sorted(folder.rglob("*.cpp")) if source not in included]
    headers = [*sorted(folder.rglob("*.h")), *included]
    flags = [*_FLAGS, *_vector_flags()]
    library = ctypes.CDLL(str(build_library("kernelgauge_ptx", sources, flags, headers=headers)))
    region: list[type] = [c_uint32, c_uint32, POINTER(StorageLayout), c_uint64, c_uint64]
    shadowed: list[type] = [c_void_p, c_void_p, c_uint64, c_uint32]
    signatures: dict[str, tuple[type | None, list[type]]] = {
        "ptx_handler_names": (c_char_p, []),
        "ptx_create": (c_void_p, [POINTER(LaunchSetup)]),
        "ptx_add_region": (c_bool, [c_void_p, *region]),
        "ptx_advance": (c_bool, [c_void_p, POINTER(LaunchOutcome)]),
        "ptx_destroy": (None, [c_void_p]),
        "ptx_mirrors": (c_bool, shadowed),
        "ptx_settle": (None, [c_void_p, *shadowed]),
        "ptx_demangle": (c_size_t, [c_char_p, c_char_p, c_size_t]),
    }
    for name, (result, arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def handler_numbers() -> dict[str, int]:
    names = native_machine().ptx_handler_names().decode().splitlines()
    return {name: number for number, name in enumerate(names)}


def demangle(name: str) -> str:
    """A C++ name as it was declared. Any other name stays as it is."""
    readable = ctypes.create_string_buffer(_LONGEST_NAME)
    if not name.startswith("_Z"):
        return name
    length = native_machine().ptx_demangle(name.encode(), readable, _LONGEST_NAME)
    return readable.raw[:length].decode(errors="replace") or name
