"""Build and load the library that stands for libcudart, libc10_cuda and libtorch_cuda."""

import ctypes
import functools
from pathlib import Path
from typing import Any, Final

import torch

from kernelgauge.bridge.cuda.build.toolkit import include_folders
from kernelgauge.engines.core.native import build_library
from kernelgauge.model.errors import Unsupported

_NATIVE: Final = Path(__file__).parent / "native"
_TORCH: Final = Path(torch.__file__).parent
_SONAME: Final = "libkernelgauge_cuda.so"

Server = ctypes.CFUNCTYPE(
    ctypes.c_bool,
    ctypes.c_char_p,
    ctypes.POINTER(ctypes.c_int64),
    ctypes.c_int64,
    ctypes.POINTER(ctypes.c_int64),
)
"""Takes a request, its arguments, their count and the place for its answer. False stops a call."""


def _torch_flags() -> list[str]:
    abi = int(torch.compiled_with_cxx11_abi())
    return [
        *("-O0", "-fno-access-control", "-DAT_PER_OPERATOR_HEADERS"),
        f"-D_GLIBCXX_USE_CXX11_ABI={abi}",
        f"-DKERNELGAUGE_TORCH={torch.__version__}",  # Another release needs another build.
        *("-isystem", str(_TORCH / "include")),
    ]


def _link_flags() -> list[str]:
    return ["-Wl,-Bsymbolic", f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ldl"]


@functools.cache
def library_path() -> Path:
    sources = [_NATIVE / name for name in ("requests.cpp", "host_access.cpp", "torch/torch.cpp")]
    sources += sorted(_NATIVE.glob("runtime/*.cpp"))
    exports = _NATIVE / "exports.map"
    flags = _torch_flags()
    for folder in include_folders():
        flags += ["-isystem", str(folder)]
    return build_library(
        "kernelgauge_cuda",
        sources,
        flags,
        headers=[*sorted(_NATIVE.rglob("*.h")), exports],
        link_flags=[f"-Wl,-soname,{_SONAME}", f"-Wl,--version-script={exports}", *_link_flags()],
    )


def _opened(path: Path) -> ctypes.PyDLL:
    """A new release of torch may declare functions that the stand-in does not define."""
    try:
        return ctypes.PyDLL(str(path))
    except OSError as error:
        reason = str(error).removeprefix(f"{path}: ")
        raise Unsupported(
            f"the emulator's stand-in for CUDA does not load with torch {torch.__version__} "
            f"({reason}). Upgrade kernelgauge, or use an earlier torch"
        ) from None


@functools.cache
def library() -> ctypes.PyDLL:
    """Its own functions are quick, and some of them change tensors, so they keep the GIL."""
    loaded = _opened(library_path())
    table: list[Any] = [ctypes.c_void_p, ctypes.c_int64]
    loaded.kernelgauge_put_labels.argtypes = table
    loaded.kernelgauge_remove_labels.argtypes = table
    loaded.kernelgauge_close_pages.argtypes = table
    loaded.kernelgauge_open_pages.restype = ctypes.c_void_p
    return loaded


@functools.cache
def autograd_library() -> ctypes.PyDLL:
    source = _NATIVE / "autograd_nodes.cpp"
    path = build_library("autograd_nodes", [source], _torch_flags(), link_flags=_link_flags())
    loaded = _opened(path)
    loaded.kernelgauge_mend_node.argtypes = [ctypes.py_object, ctypes.c_bool]
    return loaded
