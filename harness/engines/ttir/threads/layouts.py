"""Which thread holds which element of each load, store and atomic, as the TTGIR says."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

import numpy as np

from kernelgauge.engines.core.arrays import Shape
from kernelgauge.engines.core.races import Use
from kernelgauge.engines.ttir.ir.syntax import Locations, closing, parse_dictionary, split_list
from kernelgauge.model.findings import SourceLine

WARP: Final = 64
"""Threads are numbered in steps of this from warp to warp, since no card's warp has more lanes."""

_ALIAS: Final = re.compile(r"^(#\w+) = (.*)$", re.MULTILINE)
_DIALECT: Final = r"(?:tt\.|amdg(?:pu)?\.buffer_)"
_ACCESS: Final = re.compile(
    rf"\b(?:(?P<READ>{_DIALECT}load|ttg\.async_copy_global_to_local)|(?P<WRITE>{_DIALECT}store)"
    rf"|(?P<ATOMIC>{_DIALECT}atomic_\w+)) (?P<rest>.*) (?P<location>loc\(.*)$",
    re.MULTILINE,
)
# The first tensor of an access: its pointers, or the values of one of AMD's buffer operations.
_TENSOR: Final = re.compile(r"tensor(<((?:\d+x)+))")
_WARPS: Final = re.compile(r'"ttg\.num-warps" = (\d+)')


@dataclass(frozen=True)
class Blocked:
    """Triton's blocked layout. `sliced` are the axes of it that the tensor lacks."""

    per_thread: Sequence[int]
    threads: Sequence[int]
    warps: Sequence[int]
    order: Sequence[int]  # the fastest axis first
    sliced: tuple[int, ...] = ()  # in the order in which to put them back

    def _whole(self, values: Sequence[np.ndarray | int], filler: int) -> list[np.ndarray | int]:
        whole = list(values)
        for axis in self.sliced:
            whole.insert(axis, filler)
        return whole

    def holders(self, coordinates: Sequence[np.ndarray]) -> np.ndarray:
        """The first thread that holds each element, which is the one that stores it."""
        places, lane, warp = self._whole(coordinates, 0), np.zeros(1, int), np.zeros(1, int)
        for axis in reversed(self.order):
            thread = places[axis] // self.per_thread[axis]
            lane = lane * self.threads[axis] + thread % self.threads[axis]
            warp = warp * self.warps[axis] + thread // self.threads[axis] % self.warps[axis]
        return warp * WARP + lane

    def repeats(self, shape: Shape) -> bool:
        """Whether several threads hold each element."""
        counts = zip(self._whole(shape, 1), self.per_thread, self.threads, self.warps, strict=True)
        return any(max(n // each, 1) < threads * warps for n, each, threads, warps in counts)


Layout = Blocked | str
"""The text of any other layout, of which it is only known that it equals itself."""


class Layouts:
    def __init__(self, ttgir: str) -> None:
        self._aliases = dict(_ALIAS.findall(ttgir))
        self.warps = int(_WARPS.findall(ttgir)[0])
        self._found: dict[tuple[Use, SourceLine | None, Shape], list[Layout]] = defaultdict(list)
        locations = Locations(self._aliases)
        for match in _ACCESS.finditer(ttgir):
            [use] = (use for use in Use if match[use.name])
            shape: Shape = ()
            layout: Layout = Blocked([1], [WARP], [self.warps], [0], (0,))
            if tensor := _TENSOR.search(rest := match["rest"]):
                shape = tuple(map(int, tensor[2].split("x")[:-1]))
                inside = rest[tensor.start(1) + 1 : closing(rest, tensor.start(1)) - 1]
                layout = self._parse(split_list(inside)[1])
            self._found[use, locations.source(match["location"]), shape].append(layout)

    def _parse(self, text: str) -> Layout:
        text = self._aliases.get(text, text)
        name, _, body = text.partition("<")
        if name not in ("#ttg.blocked", "#ttg.slice"):
            return text
        fields = parse_dictionary(body[:-1])
        if name == "#ttg.blocked":
            keys = ("sizePerThread", "threadsPerWarp", "warpsPerCTA", "order")
            return Blocked(*(fields[key] for key in keys))
        parent = self._parse(fields["parent"])
        if isinstance(parent, str):
            return text
        return replace(parent, sliced=(fields["dim"], *parent.sliced))

    def of(self, use: Use, source: SourceLine | None, shape: Shape) -> list[Layout]:
        """The layout of each such access on the line. A tensor descriptor's access has none."""
        return self._found.get((use, source, shape), [])
