"""The edits that make Triton's PTX ready for the PTX engine. None changes what it computes."""

import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Final

_DYNAMIC_SHARED: Final = re.compile(r"\.extern (\.shared .* global_smem)\[\];")
_FILE: Final = re.compile(r'^\s*\.file\s+(\d+) "(.*)"', re.MULTILINE)
_LOCATION_WITH_CALLERS: Final = re.compile(r"\.loc\s+(\d+ \d+ \d+)\s*// \S+ (@\[.*)")
_CALLER: Final = re.compile(r"@\[ (\S+):(\d+):(\d+)")
_INLINE_ASSEMBLY: Final = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_LOCATION: Final = re.compile(r"^\s*\.loc\s.*\n", re.MULTILINE)
_BARRIER: Final = re.compile(r"\s*(bar|barrier)(\.cta)?\.sync")


def with_shared_size(ptx: str, size: int) -> str:
    """With the size in the code, a launch can be described before its kernel is compiled."""
    return _DYNAMIC_SHARED.sub(rf"\1[{max(size, 1)}];", ptx)


def with_replicated_stores(ptx: str) -> str:
    """Threads that hold one element of a tensor all store it to shared memory, which is no race.

    After a reduction their copies may differ in the last bits, since each adds in its own order.
    """
    return ptx.replace("st.shared", "st.replicated.shared")


def without_lines_in_assembly(ptx: str) -> str:
    """LLVM counts the lines of inline assembly as if they were those of the user's file."""
    return _INLINE_ASSEMBLY.sub(lambda block: _LOCATION.sub("", block[0]), ptx)


def with_callers(ptx: str) -> str:
    """Triton 3.6 names the callers of an inlined line only in a comment. This spells them out."""
    numbers = {PurePath(path).name: number for number, path in _FILE.findall(ptx)}

    def spelled_out(match: re.Match[str]) -> str:
        callers = [frame for frame in _CALLER.findall(match[2]) if frame[0] in numbers]
        positions = [f"{numbers[file]} {line} {column}" for file, line, column in callers]
        directives, inlined_at = [], ""
        for position in [*reversed(positions), match[1]]:
            directives.append(f".loc {position}{inlined_at}")
            inlined_at = f", function_name inlined, inlined_at {position}"
        return "\n".join(directives)

    return _LOCATION_WITH_CALLERS.sub(spelled_out, ptx)


def _lines_with_places(ptx: str) -> Iterator[tuple[str, str]]:
    place = ""
    for line in ptx.splitlines(keepends=True):
        if line.lstrip().startswith(".loc\t"):
            place = line.partition("//")[2]
        yield line, place


def with_barriers_of(launched: str, with_assertions: str) -> str:
    """Triton puts a barrier after each assertion, which would hide a race of the real launch."""
    real = {place for line, place in _lines_with_places(launched) if _BARRIER.match(line)}
    lines = _lines_with_places(with_assertions)
    return "".join(line for line, place in lines if place in real or not _BARRIER.match(line))
