"""Link an extension's objects against the stand-in runtime.

A function of CUDA's that the stand-in lacks gets a stub, which refuses the call by name. So the
extension loads, and only the ops that reach such a function are unchecked.
"""

import ctypes
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from kernelgauge.bridge.cuda.build.records import content_stamp
from kernelgauge.bridge.cuda.build.tools import run
from kernelgauge.engines.core.native import cache_folder, digest_of, find_compiler, made_once

_OF_CUDA: Final = re.compile(
    r"(__cuda|cuda|cu|cublas|cudnn|cufft|curand|cusolver|cusparse|nccl|nvrtc|nvtx|nvml)[A-Z]"
)
_OF_TORCH: Final = re.compile(r"_ZNK?(2at|3c10|5torch4cuda)|aoti_torch_|torch_")
# Torch has `at::getHostAllocator`, but for CUDA it gives a null pointer, or the real allocator.
_UNUSABLE: Final = "_ZN2at16getHostAllocatorEN3c1010DeviceTypeE"
_TORCH_LIBRARIES: Final = ("libc10.so", "libtorch_cpu.so", "libtorch_python.so")
_STUB: Final = """
extern "C" __attribute__((visibility("hidden"))) long stub{number}() asm("{symbol}");
long stub{number}() {{
  kernelgauge_refuse({name});
  return 0;
}}
"""


def is_of_a_gpu_library(symbol: str) -> bool:
    """Whether CUDA or torch would define a symbol that is missing."""
    return bool(_OF_CUDA.match(symbol) or _OF_TORCH.match(symbol))


def _symbols(files: Sequence[Path], *options: str) -> list[str]:
    listing = run(["nm", "--no-sort", *options, *files], files[0].parent)
    return re.findall(r"^[\da-f ]{16} [^wv] ([^@\n]+)", listing, re.MULTILINE)


def _stubs(objects: Sequence[Path], runtime: Sequence[Path], torch_folder: Path) -> str:
    needed = _symbols(objects, "--undefined-only")
    names = _symbols(objects, "--undefined-only", "--demangle")
    defined = {*_symbols(objects, "--defined-only"), *_symbols(runtime, "-D", "--defined-only")}
    torch_cpu = ctypes.CDLL(str(torch_folder / "libtorch_cpu.so"))
    text = 'extern "C" void kernelgauge_refuse(const char* name);\n'
    for number, (symbol, name) in enumerate(dict(zip(needed, names, strict=True)).items()):
        is_function = symbol == name or "(" in name
        torch_lacks_it = _OF_TORCH.match(symbol) and not hasattr(torch_cpu, symbol)
        is_refused = _OF_CUDA.match(symbol) or torch_lacks_it or symbol == _UNUSABLE
        if is_function and symbol not in defined and is_refused:
            text += _STUB.format(
                number=number, symbol=symbol, name=json.dumps(name.partition("(")[0])
            )
    return text


def _files_named_by(flags: Sequence[str]) -> list[Path]:
    """The user's own objects and archives, whose code goes into the library."""
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-L")]
    archives = [f"lib{flag[2:]}.a" for flag in flags if flag.startswith("-l")]
    named = [Path(flag) for flag in flags if flag.endswith((".o", ".a"))]
    return [*named, *(folder / archive for folder in folders for archive in archives)]


def link(
    name: str,
    objects: Sequence[Path],
    runtime: Sequence[Path],
    torch_folder: Path,
    flags: Sequence[str],
) -> Path:
    inputs = [*objects, *runtime, *(torch_folder / library for library in _TORCH_LIBRARIES)]

    def make(draft: Path) -> None:
        (draft.parent / "stubs.cpp").write_text(_stubs(objects, runtime, torch_folder))
        command = [*find_compiler(), "-shared", "-fPIC", "stubs.cpp"]
        run([*command, *inputs, *flags, "-o", draft], draft.parent)

    key = digest_of(*map(str, inputs), *flags, *map(content_stamp, _files_named_by(flags)))
    return made_once(cache_folder("cuda", "libraries") / f"{name}-{key}.so", make)
