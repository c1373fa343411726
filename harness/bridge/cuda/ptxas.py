"""What ptxas makes of a kernel's PTX for one card: its registers and its spills."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from kernelgauge.bridge.cuda.build.toolkit import find_toolkit
from kernelgauge.bridge.cuda.build.tools import CompileFailure, read_text, run, write_text
from kernelgauge.bridge.libdevice import KEPT_AS_CALLS
from kernelgauge.engines.core.native import cache_folder, digest_of, find_compiler, made_once
from kernelgauge.model.errors import Unsupported

_DECLARATION: Final = re.compile(r"\.extern\s+\.func\s+(?:\([^)]*\)\s*)?(__nv_\w+)\s*\([^)]*\)\s*;")
_HEADER: Final = re.compile(r"\.address_size\s+64")
_OF_TWO: Final = ("pow", "atan2")
_STAND_IN: Final = "kernelgauge_library"


@dataclass(frozen=True)
class RegisterUse:
    registers: int  # of a thread
    spilled_bytes: int


def _cached_text(name: str, source: str, command: list[str], output: str | None) -> str:
    """Run a tool on a file with this source. Return the file that it writes, or what it prints."""

    def make(draft: Path) -> None:
        with tempfile.TemporaryDirectory(dir=cache_folder("cuda", "work")) as place:
            write_text(Path(place, name), source)
            printed = run([*command, name], Path(place))
            write_text(draft, read_text(Path(place, output)) if output else printed)

    key = digest_of(find_toolkit().identity, *command[1:], source)
    return read_text(made_once(cache_folder("cuda", "objects") / f"{key}.txt", make))


def _forwarding_function(name: str) -> str:
    plain = name.removeprefix("__nv_").removeprefix("fast_")
    is_single = name.startswith("__nv_fast_") or f"{name}f" not in KEPT_AS_CALLS
    real, function = ("float", plain[:-1]) if is_single else ("double", plain)
    result, types = real, [real]
    if function.startswith("sincos"):
        result, types = "void", [real, f"{real}*", f"{real}*"]
    elif function in (*_OF_TWO, "powi"):
        types.append("int" if function == "powi" else real)
    parameters = ", ".join(f"{type_} x{at}" for at, type_ in enumerate(types))
    arguments = ", ".join(f"x{at}" for at in range(len(types)))
    return (
        f'extern "C" __device__ {result} {name}({parameters});\n'
        f'extern "C" __device__ {result} {_STAND_IN}{name}({parameters})'
        f" {{ return {name}({arguments}); }}\n"
    )


def _with_libdevice(ptx: str) -> str:
    """The emulator's PTX only calls the transcendental functions. ptxas needs them, to inline."""
    names = sorted(set(_DECLARATION.findall(ptx)).intersection(KEPT_AS_CALLS))
    if not names:
        return ptx
    command = [str(find_toolkit().nvcc), "-ccbin", find_compiler()[-1], "-ptx", "-rdc=true"]
    command += ["-arch=compute_80", "-o", "library.ptx"]
    source = "".join(map(_forwarding_function, names))
    library = _HEADER.split(_cached_text("library.cu", source, command, "library.ptx"))[1]
    # The module may have its own copies of libdevice's tables and slow paths.
    library = re.sub(r"\b__(cudart|internal)_", rf"{_STAND_IN}_\1_", library)
    library = library.replace(f"{_STAND_IN}__nv_", "__nv_").replace(".visible ", "")
    header = _HEADER.search(ptx)
    assert header is not None
    body = _DECLARATION.sub(lambda at: "" if at[1] in names else at[0], ptx[header.end() :])
    return ptx[: header.end()] + library + body


def knows_architecture(arch: str) -> bool:
    return f"'{arch}'" in _cached_text("none", "", [str(find_toolkit().ptxas), "--help"], None)


def register_use(ptx: str, kernel: str, arch: str) -> RegisterUse:
    """`kernel` is the mangled name. Raises Unsupported if ptxas gives no answer."""
    command = [str(find_toolkit().ptxas), f"-arch={arch}", "-v", f"--entry={kernel}"]
    try:
        printed = _cached_text("module.ptx", _with_libdevice(ptx), command, None)
    except CompileFailure as failure:
        raise Unsupported(f"ptxas failed: {str(failure).strip().splitlines()[0]}") from None
    registers = re.search(r"Used (\d+) registers", printed)
    spills = re.findall(r"(\d+) bytes spill stores", printed)
    if registers is None or not spills:
        raise Unsupported("ptxas did not say how many registers it used")
    return RegisterUse(int(registers[1]), sum(map(int, spills)))
