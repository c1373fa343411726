"""Decide from the compiled kernel whether two accesses of one program to an element race."""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from itertools import product
from typing import Final

import numpy as np

from kernelgauge.engines.core.races import Use
from kernelgauge.engines.ttir.compiler import Compiler
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.machine import Routine
from kernelgauge.engines.ttir.threads.barriers import BLOCK_WIDE, WARP_WIDE, Barriers, place_of
from kernelgauge.engines.ttir.threads.executions import Execution, Meetings
from kernelgauge.engines.ttir.threads.layouts import WARP, Blocked, Layouts
from kernelgauge.engines.ttir.threads.pairs import Pairs, use_of

_SAME_THREAD, _SAME_WARP, _OTHER_WARP = range(3)
_ORDERED_BY: Final = {_SAME_WARP: (BLOCK_WIDE, WARP_WIDE), _OTHER_WARP: (BLOCK_WIDE,)}

Entries = Mapping[Routine, np.ndarray]
"""For each block, the times at which each program entered it last and last but one, or -1."""


@lru_cache(maxsize=64)
def _read(ttgir: str, ptx: str) -> tuple[Layouts, Barriers]:
    return Layouts(ttgir), Barriers(ptx)


class _Fences:
    """The compiler's barriers of some kinds, as they lie between two accesses."""

    def __init__(
        self,
        pairs: Pairs,
        barriers: Barriers,
        kinds: tuple[str, ...],
        first: Operation,
        second: Operation,
    ) -> None:
        self._pairs, self._first, self._second = pairs, first, second
        start, end = ((use_of(op), place_of(op.source)) for op in (first, second))
        self._places = barriers.places(kinds) - {start[1], end[1]}
        self._on_every_path = not barriers.may_follow(start, end, kinds)
        ops = pairs.flow.operations[pairs.position[first] : pairs.position[second]]
        is_straight = not any(op.name.startswith(("scf.", "cf.")) for op in ops)
        self._in_line = is_straight and any(
            place_of(op.source) in self._places for op in ops if op.source
        )
        self._needed: dict[Routine, int] = {}

    def _entries_needed(self, routine: Routine) -> int:
        """How often a block must be entered before one of its barriers has run; 0 for never."""
        if routine not in self._needed:
            flow, position = self._pairs.flow, self._pairs.position
            inside = {inner for op in routine.operations for inner in (op, *flow.inside(op))}
            comes_round = self._first in inside and position[self._first] <= position[self._second]
            if self._places.isdisjoint(map(place_of, routine.lines)):
                self._needed[routine] = 0
            else:
                self._needed[routine] = 1 if self._second not in inside or comes_round else 2
        return self._needed[routine]

    def passed(self, since: int, entries: Entries, programs: int) -> np.ndarray:
        """Which programs have surely met a barrier. The PTX cannot tell how often a loop ran."""
        passed = np.full(programs, self._on_every_path)
        if self._on_every_path:
            return passed
        went_straight = np.full(programs, self._in_line)
        for routine, times in entries.items():
            if needed := self._entries_needed(routine):
                passed |= times[needed - 1] >= since
            if self._in_line:
                went_straight &= times[0] < since
        return passed | went_straight


class Confirmer:
    """Confirms or dismisses the suspected races of one launch."""

    def __init__(self, pairs: Pairs, compiler: Compiler) -> None:
        self.pairs, self._compiler = pairs, compiler
        self.has_gaps = False  # some suspect could not be examined
        self._fences: dict[tuple[Operation, Operation, int], _Fences] = {}
        self._safe_in_place: dict[tuple[Operation, Operation, bool, bool], bool] = {}

    @cached_property
    def _compiled(self) -> tuple[Layouts, Barriers]:
        return _read(*self._compiler.assembly())

    @property
    def has_compiled(self) -> bool:
        return "_compiled" in vars(self)

    def is_safe_in_place(self, first: Execution, second: Execution) -> bool:
        """Whether two executions cannot race, given that each lane touches the same element."""
        key = (first.op, second.op, first.is_broadcast, second.is_broadcast)
        if key not in self._safe_in_place:
            lanes = np.arange(first.op.operands[0].type.size)
            met = Meetings(np.zeros_like(lanes), lanes, lanes, lanes)
            self._safe_in_place[key] = not self._unsafe_distances(first, second, met, 1).any()
        return self._safe_in_place[key]

    def ordered(
        self,
        first: Execution,
        second: Execution,
        entries: Entries,
        programs: int,
        distance: int = _OTHER_WARP,
    ) -> np.ndarray:
        """The programs in which the compiler's barriers order threads that are so far apart."""
        key = (first.op, second.op, distance)
        if key not in self._fences:
            barriers, kinds = self._compiled[1], _ORDERED_BY[distance]
            self._fences[key] = _Fences(self.pairs, barriers, kinds, first.op, second.op)
        return self._fences[key].passed(first.time, entries, programs)

    def racing(
        self, first: Execution, second: Execution, met: Meetings, entries: Entries, programs: int
    ) -> int | None:
        """The index of a pair of lanes in `met` that races, or None if none does."""
        distances = self._unsafe_distances(first, second, met, programs)
        for distance in (_OTHER_WARP, _SAME_WARP):
            if (races := distances == distance).any():
                races &= ~self.ordered(first, second, entries, programs, distance)[met.programs]
                if races.any():
                    return int(races.argmax())
        return None

    def _unsafe_distances(
        self, first: Execution, second: Execution, met: Meetings, programs: int
    ) -> np.ndarray:
        """How far apart the threads of each meeting are, or 0 if they need no barrier."""
        shapes = [side.op.operands[0].type.shape for side in (first, second)]
        ours, theirs = (
            np.unravel_index(positions, shape) if shape else ()
            for positions, shape in zip((met.first, met.second), shapes, strict=True)
        )
        has_moved = np.full(programs, len(ours) != len(theirs))
        for our_axis, their_axis in zip(ours, theirs, strict=False):
            has_moved[met.programs[our_axis != their_axis]] = True
        in_place = ~has_moved[met.programs]
        is_safe = in_place & self.pairs.is_update(first.op, second.op)
        nearest = np.zeros(len(is_safe), int)
        if is_safe.all():
            return nearest
        # A line with several such accesses has several layouts. Each program gets the most benign.
        least = np.full(programs, _OTHER_WARP + 1)
        choices = (
            self._compiled[0].of(use_of(side.op), side.op.source, shape)
            for side, shape in zip((first, second), shapes, strict=True)
        )
        for our_layout, their_layout in product(*choices):
            farthest = _OTHER_WARP if self._compiled[0].warps > 1 else _SAME_WARP
            if isinstance(our_layout, str) or isinstance(their_layout, str):
                distances = np.where(in_place & (our_layout == their_layout), 0, farthest)
            elif self._all_read(first, our_layout) or self._all_read(second, their_layout):
                distances = np.full(len(is_safe), farthest)
            else:
                a, b = our_layout.holders(ours), their_layout.holders(theirs)
                distances = np.zeros(len(is_safe), int) + (a != b) + (a // WARP != b // WARP)
            most = np.zeros(programs, int)
            for distance in (_SAME_WARP, _OTHER_WARP):
                most[met.programs[distances == distance]] = distance
            nearest = np.where((most < least)[met.programs], distances, nearest)
            least = np.minimum(least, most)
        if use_of(first.op) is Use.READ:
            # A warp's lanes issue a load together, and so before any of them stores.
            is_safe |= nearest == _SAME_WARP
        return np.where(is_safe, _SAME_THREAD, nearest)

    def _all_read(self, side: Execution, layout: Blocked) -> bool:
        """Whether several threads load each element, and it matters what each of them read."""
        if use_of(side.op) is not Use.READ:
            return False
        shape = side.op.results[0].type.shape
        return side.is_broadcast or (layout.repeats(shape) and self.pairs.spreads(side.op))
