"""The names and lines that a user knows, for those that the compiler wrote."""

import functools
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Final

from kernelgauge.engines.ptx.library import demangle
from kernelgauge.engines.ptx.syntax import DebugLocation
from kernelgauge.model.findings import SourceLine

_LONGEST_TEMPLATE: Final = 60  # characters of template arguments that a name keeps
_FRAMEWORK_HEADER: Final = re.compile(
    r"/torch/include/|/include/(cutlass|cute)/|/triton/(experimental/gluon/)?language/"
)
_SYSTEM_HEADER: Final = re.compile(r"^/usr/(include|lib)/|/include/(c\+\+|cccl|cub|thrust|crt)/")


def _without_last_group(text: str, opening: str, closing: str) -> str:
    """The text up to the bracket that its last character closes."""
    depth = 0
    for at in reversed(range(len(text) if text.endswith(closing) else 0)):
        depth += {closing: 1, opening: -1}.get(text[at], 0)
        if depth == 0:
            return text[:at]
    return text


def _leading_names(mangled: str) -> str:
    """The C++ library does not demangle a name of over 1,024 characters, as CUTLASS's are."""
    names, rest = [], mangled.removeprefix("_Z").lstrip("NL")
    while length := re.match(r"L?(\d+)", rest):
        end = length.end() + int(length[1])
        names.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(name for name in names if not name.startswith("_GLOBAL__N"))


def kernel_name(mangled: str) -> str:
    """As in `scale<float, 4>`: with no result and no parameters.

    Long template arguments give way to a checksum, which still tells the instances apart.
    """
    if mangled.startswith("_Z") and demangle(mangled) == mangled:
        return f"{_leading_names(mangled)}<...{zlib.crc32(mangled.encode()):08x}>"
    declared = demangle(mangled).replace("(anonymous namespace)::", "").removeprefix("void ")
    name = _without_last_group(declared, "(", ")")
    template = _without_last_group(name, "<", ">")
    if len(name) - len(template) <= _LONGEST_TEMPLATE:
        return name
    return f"{template}<...{zlib.crc32(name.encode()):08x}>"


def variable_name(mangled: str) -> str:
    """A variable's own name, without its function or its namespace."""
    return demangle(mangled.partition("#")[0]).rpartition("::")[2]


@functools.cache
def _distance_from_user(file: str) -> int:
    """0 for the user's own code, 1 for torch, Triton and CUTLASS, and 2 for toolkit and system."""
    if _FRAMEWORK_HEADER.search(file):
        return 1
    in_toolkit = any(
        folder.name == "include" and (folder / "cuda_runtime_api.h").exists()
        for folder in Path(file).parents
    )
    return 2 if in_toolkit or _SYSTEM_HEADER.search(file) else 0


def frames_of(location: DebugLocation | None, files: Mapping[int, str]) -> list[SourceLine]:
    """A statement's line, and then those of the calls that it was inlined at."""
    frames = []
    while location is not None:
        if location.line > 0 and location.file in files:
            frames.append(SourceLine(os.path.normpath(files[location.file]), location.line))
        location = location.inlined_at
    return frames


def is_users_line(line: SourceLine) -> bool:
    return _distance_from_user(line.file) == 0


def line_to_blame(frames: list[SourceLine]) -> SourceLine | None:
    """The innermost of the lines that are nearest to the user's own code."""
    return min(frames, key=lambda line: _distance_from_user(line.file), default=None)
