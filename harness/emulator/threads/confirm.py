"""Decide from the compiled kernel whether two accesses of one program to an element race."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import Final

import numpy as np

from kernelgauge.emulator.machine import Routine
from kernelgauge.emulator.races import Use
from kernelgauge.emulator.records import Compiler
from kernelgauge.emulator.threads.barriers import BLOCK_WIDE, WARP_WIDE, Barriers, Place, place_of
from kernelgauge.emulator.threads.layouts import WARP, Layout, Layouts
from kernelgauge.emulator.threads.pairs import Pairs, use_of
from kernelgauge.model.findings import SourceLine
from kernelgauge.ttir import Operation

_SAME_THREAD, _SAME_WARP, _OTHER_WARP = range(3)
_ORDERED_BY: Final = {_SAME_WARP: (BLOCK_WIDE, WARP_WIDE), _OTHER_WARP: (BLOCK_WIDE,)}


@dataclass(frozen=True)
class Party:
    """One access's part in the elements that both touch."""

    op: Operation
    coordinates: Sequence[np.ndarray]  # in its tensor, for each axis
    is_broadcast: bool  # its pointers repeat along an axis


@lru_cache(maxsize=64)
def _read(ttgir: str, ptx: str) -> tuple[Layouts, Barriers]:
    return Layouts(ttgir), Barriers(ptx)


class Confirmer:
    """For one launch."""

    def __init__(self, pairs: Pairs, compiler: Compiler) -> None:
        self.pairs, self._compiler = pairs, compiler
        self.looks: Counter[tuple[Operation, Operation]] = Counter()  # that each pair has had

    @cached_property
    def _compiled(self) -> tuple[Layouts, Barriers]:
        return _read(*self._compiler.assembly())

    def racing(self, first: Party, second: Party, trail: Sequence[Routine]) -> int | None:
        """The index of an element that races. `trail` has the blocks entered between the two."""
        in_place = len(first.coordinates) == len(second.coordinates) and all(
            map(np.array_equal, first.coordinates, second.coordinates)
        )
        if in_place and self.pairs.is_update(first.op, second.op):
            return None
        layouts, barriers = self._compiled
        choices = (
            layouts.of(use_of(one.op), one.op.source, one.op.operands[0].type.shape)
            for one in (first, second)
        )
        options = [self._distances(first, second, a, b, in_place) for a, b in product(*choices)]
        if not options:
            return None
        distances = min(options, key=np.max)
        distance = int(distances.max())
        # A warp's lanes issue a load together, and so before any of them stores.
        if distance <= (_SAME_WARP if use_of(first.op) is Use.READ else _SAME_THREAD):
            return None
        ends = [(use_of(one.op), place_of(one.op.source)) for one in (first, second)]
        passed = self._between(first.op, second.op, trail) - {place for _, place in ends}
        if passed & barriers.places(_ORDERED_BY[distance]):
            return None
        unordered = barriers.may_follow(ends[0], ends[1], _ORDERED_BY[distance])
        return int(distances.argmax()) if unordered else None

    def _distances(
        self, first: Party, second: Party, ours: Layout, theirs: Layout, in_place: bool
    ) -> np.ndarray:
        farthest = np.array([_OTHER_WARP if self._compiled[0].warps > 1 else _SAME_WARP])
        if isinstance(ours, str) or isinstance(theirs, str):
            return np.array([_SAME_THREAD]) if ours == theirs and in_place else farthest
        for side, layout in ((first, ours), (second, theirs)):
            if use_of(side.op) is Use.READ and (
                side.is_broadcast
                or (layout.repeats(side.op.results[0].type.shape) and self.pairs.spreads(side.op))
            ):
                return farthest
        a, b = ours.holders(first.coordinates), theirs.holders(second.coordinates)
        return (a != b).astype(int) + (a // WARP != b // WARP)

    def _between(
        self, first: Operation, second: Operation, trail: Sequence[Routine]
    ) -> set[Place | None]:
        """Lines that surely ran between the two. The PTX alone cannot tell how often a loop ran."""
        flow, position = self.pairs.flow, self.pairs.position
        lines: set[SourceLine] = set()
        for routine, count in Counter(trail).items():
            inside = {one for op in routine.operations for one in (op, *flow.inside(op))}
            comes_round = first in inside and position[first] <= position[second]
            if count > 1 or second not in inside or comes_round:
                lines |= routine.lines
        ops = flow.operations[position[first] : position[second]]
        if not trail and not any(op.name.startswith(("scf.", "cf.")) for op in ops):
            lines |= {op.source for op in ops if op.source}
        return set(map(place_of, lines))
