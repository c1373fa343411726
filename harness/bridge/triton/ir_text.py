"""Read facts about a compiled kernel from the text of its TTIR and TTGIR."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from kernelgauge.model.findings import SourceLine
from kernelgauge.model.places import is_users_file

_LOAD = re.compile(
    r"\b(tt\.load|tt\.descriptor_(load|gather)|\w+\.buffer_load\w*"
    r"|\w+\.async_(tma_)?(copy_global_to_local|gather))\b"
)
_LOOP = re.compile(r"\bscf\.(for|while)\b")
_RING_OF_BUFFERS = re.compile(r"local_alloc : \(\) -> !ttg\.memdesc<(\d+)x\d+x\d+x")


class _Locations:
    def __init__(self, ir: str) -> None:
        self._named = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", ir, re.MULTILINE))

    def source(self, location: str) -> SourceLine | None:
        """The first line outside Triton's own library that the location leads to."""
        if direct := re.match(r'"([^"]+)":(\d+):', location):
            return SourceLine(direct[1], int(direct[2])) if is_users_file(direct[1]) else None
        inner = (
            self.source(self._named.get(name, "")) for name in re.findall(r"#loc\d*", location)
        )
        return next(filter(None, inner), None)


def float64_lines(ttir: str) -> list[str]:
    """The source line, or "", of each operation that takes or gives a double."""
    locations, lines = _Locations(ttir), []
    for line in ttir.splitlines():
        code, _, location = line.rpartition(" loc(")
        typed = re.search(r"(?:[ (]|\dx)f64\b", code)
        if typed and not re.search(r"tt\.func|arith\.constant|\^bb", code):
            source = locations.source(location)
            lines.append(f"{Path(source.file).name}:{source.line}" if source else "")
    return lines


def pipeline_depths(ttgir: str) -> list[tuple[int, int]]:
    """The source line of each load in a loop, and how many of its tiles are in flight at once.

    The pipeliner copies a load to the front of its loop once for each trip that it runs ahead.
    Warps that only load need no such copies, and run ahead as far as their buffers allow.
    """
    copies: dict[str, Counter[int]] = defaultdict(Counter)  # by location, then by depth of loops
    buffers: dict[str, int] = {}
    open_loops: list[int] = []  # the indent of each
    for line in ttgir.splitlines():
        indent = len(line) - len(line.lstrip())
        location = line.rpartition(" loc(")[2]
        if open_loops and indent == open_loops[-1] and re.match(r"\s*}(?! do)", line):
            open_loops.pop()
        elif _LOOP.search(line):
            open_loops.append(indent)
        elif _LOAD.search(line):
            copies[location][len(open_loops)] += 1
        elif "ttg.warp_specialize" in ttgir and (ring := _RING_OF_BUFFERS.search(line)):
            buffers[location] = int(ring[1])
    locations, depths = _Locations(ttgir), []
    for location, by_depth in copies.items():
        innermost, source = max(by_depth), locations.source(location)
        if innermost and source:
            depth = max(by_depth.total() // by_depth[innermost], buffers.get(location, 1))
            depths.append((source.line, depth))
    return depths
