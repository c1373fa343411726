"""Turn the flags of a user's build into those of a build for the emulator.

Whatever decides the meaning of the code stays: macros, the language's version, `--use_fast_math`.
What only concerns machine code, debugging, warnings or speed goes.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

DEFAULT_ARCHITECTURE: Final = "80"

_ARCHITECTURE_OPTIONS: Final = (
    *("-arch", "--gpu-architecture", "-code", "--gpu-code", "-gencode", "--generate-code"),
)
_NVCC_DROPPED_WITH_VALUE: Final = (
    *_ARCHITECTURE_OPTIONS,
    *("-t", "--threads", "-split-compile", "--split-compile", "-O", "--optimize"),
    *("-rdc", "--relocatable-device-code", "-dopt", "--dopt", "-Werror", "--Werror"),
    *("-Xptxas", "--ptxas-options", "-Xfatbin", "--fatbin-options", "-Xnvlink", "--nvlink-options"),
    *("-compress-mode", "--compress-mode", "-keep-dir", "--keep-dir", "-cudart", "--cudart"),
    *("-MF", "--dependency-output", "-l", "--library", "-L", "--library-path"),
)
_NVCC_DROPPED: Final = re.compile(
    r"-(G|g|v|O\d|t\d+|dc|dlto|lto|keep|save-temps|res-usage|src-in-ptx|MD|MMD|[lL].+)"
    r"|--(device-debug|debug|verbose|device-c|dlink-time-opt|keep|save-temps|resource-usage)"
    r"|--(source-in-ptx|generate-line-info|generate-dependencies-with-compile)"
)
_HOST_DROPPED: Final = re.compile(r"-(O.*|g(gdb)?\d?|Werror.*|flto.*|MD|MMD|[lL].+)")
_PATH_OPTIONS: Final = ("-I", "-isystem", "-iquote", "--include-path", "--system-include")
_CUDA_LIBRARY: Final = re.compile(
    r"(-l:?|(.*/)?lib)(lib)?(cuda|cudart|cudadevrt|culibos|cublas|cublasLt|cudnn|cufft|curand"
    r"|cusolver|cusparse|nccl|nvrtc|nvToolsExt|c10|torch|c10_cuda|torch_(cpu|cuda\w*|python))"
    r"(_static)?(\.a|\.so[.\d]*)?"
)


def _options(flags: Sequence[str], with_value: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each flag, with its value if it is one of those named, however that was written."""
    remaining = iter(flags)
    for flag in remaining:
        name, equals, value = flag.partition("=")
        if name in with_value:
            yield name, value if equals else next(remaining, "")
        elif flag.startswith("-I") and "-I" in with_value:
            yield "-I", flag.removeprefix("-I")
        else:
            yield flag, None


def split_include_folders(flags: Sequence[str], base: Path) -> tuple[list[Path], list[str]]:
    """The folders that the flags name for headers, and the other flags."""
    folders, others = [], []
    for name, value in _options(flags, _PATH_OPTIONS):
        if value is None:
            others.append(name)
        else:
            folders.append((base / value).resolve())
    return folders, others


def for_the_host(flags: Sequence[str]) -> list[str]:
    return [flag for flag in flags if not _HOST_DROPPED.fullmatch(flag)]


def for_nvcc(flags: Sequence[str]) -> list[str]:
    kept = []
    host_options = ("-Xcompiler", "--compiler-options")
    for name, value in _options(flags, (*_NVCC_DROPPED_WITH_VALUE, *host_options)):
        if value is None and not _NVCC_DROPPED.fullmatch(name):
            kept.append(name)
        elif value is not None and name in host_options:
            host_flags = for_the_host(re.split(r"(?<!\\)[,\s]+", value.strip("'\" ")))
            kept += [f"-Xcompiler={flag}" for flag in host_flags]
        elif value is not None and (limit := register_limit([value])):
            kept.append(f"-maxrregcount={limit}")
    return kept


def register_limit(flags: Sequence[str]) -> int | None:
    """The last that nvcc's flags set, for nvcc or for ptxas."""
    limits = re.findall(r"-maxrregcount[= ,](\d+)", " ".join(flags))
    return int(limits[-1]) if limits else None


def for_the_linker(flags: Sequence[str], base: Path) -> list[str]:
    """The stand-in runtime takes the place of CUDA's libraries, and torch's are added anyway."""
    kept = []
    for name, value in _options(flags, ("-L", "-l")):
        flag = name + (value or "")
        if _CUDA_LIBRARY.fullmatch(flag):
            continue
        if flag.startswith("-L"):
            flag = f"-L{base / flag.removeprefix('-L')}"
        elif not flag.startswith("-") and (base / flag).is_file():
            flag = str(base / flag)
        kept.append(flag)
    return kept


def newer_architecture(flags: Sequence[str]) -> str | None:
    """The oldest architecture that nvcc's flags name, such as "90a", if all are after sm80."""
    values = [value for _, value in _options(flags, _ARCHITECTURE_OPTIONS) if value]
    named = re.findall(r"(?:sm|compute|lto)_(\d+)([af]?)", " ".join(values))
    if not named:
        return None
    number, suffix = min(named, key=lambda architecture: int(architecture[0]))
    return number + suffix if int(number) > int(DEFAULT_ARCHITECTURE) else None
