"""One execution of a load, store or atomic, and the lanes in which two of them meet."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Final

import numpy as np

from kernelgauge.engines.core.footprint import Footprint, Runs
from kernelgauge.engines.core.races import Use
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.threads.pairs import use_of

_ELEMENT_BITS: Final = 40


@dataclass(frozen=True)
class _LaneSet:
    """The active lanes of all programs, sorted by program and then by element."""

    keys: np.ndarray  # the program in the high bits, the element in the low ones
    positions: np.ndarray  # in the access's tensor, flattened
    cells: np.ndarray  # in the flattened result of `Runs.gather`

    def __getitem__(self, chosen: np.ndarray) -> "_LaneSet":
        return _LaneSet(self.keys[chosen], self.positions[chosen], self.cells[chosen])

    @cached_property
    def distinct(self) -> "_LaneSet":
        """These lanes, keeping only the first where several of one program share an element."""
        is_first = np.append(True, self.keys[1:] != self.keys[:-1])
        return self if is_first.all() else self[is_first]


@dataclass(eq=False)
class Execution:
    op: Operation
    footprint: Footprint
    runs: Runs
    programs: np.ndarray  # those that made it, counted from the batch's first
    time: int  # how many blocks the batch had entered by then
    # The numbers of the op's earlier executions whose entries in the shadow this one replaced.
    hides: tuple[int, ...] = ()

    @property
    def is_broadcast(self) -> bool:
        """Whether its pointers repeat along an axis."""
        covered = math.prod(self.footprint.shape[1:]) * self.footprint.width
        return covered < self.op.operands[0].type.size

    def repeats(self, other: "Execution") -> bool:
        """Whether each lane of each program touches the same element in both."""
        ours, theirs = self.runs, other.runs
        return (
            (ours.low, ours.high, ours.length) == (theirs.low, theirs.high, theirs.length)
            and self.footprint.shape == other.footprint.shape
            and self.footprint.lane == other.footprint.lane
            and self.op.operands[0].type.shape == other.op.operands[0].type.shape
            and _are_equal(ours.starts, theirs.starts)
            and _are_equal(ours.rows, theirs.rows)
            and _are_equal(self.programs, other.programs)
        )

    @cached_property
    def lanes(self) -> _LaneSet:
        footprint, runs, shape = self.footprint, self.runs, self.op.operands[0].type.shape
        rows = np.arange(len(runs.starts)) if runs.rows is None else runs.rows
        axes = [axis[:, None] for axis in np.unravel_index(rows, footprint.shape)]
        if footprint.lane:
            axes[-1], axes[footprint.lane] = axes[footprint.lane], np.arange(runs.length)
        positions = np.zeros((len(rows), runs.length), np.int64)
        for extent, axis in zip(shape, axes[1:], strict=False):
            positions = positions * extent + axis
        if footprint.shape[0] == 1:  # every program makes the same runs
            programs = self.programs[:, None, None]
        else:
            programs = self.programs[axes[0]]
        keys = ((programs.astype(np.int64) << _ELEMENT_BITS) + runs.elements()).ravel()
        order = keys.argsort(kind="stable")
        cells = order % positions.size
        return _LaneSet(keys[order], positions.ravel()[cells], cells)

    @property
    def fills_its_tensor(self) -> bool:
        """Whether no lane is masked off, and each has an element of its own."""
        return len(self.lanes.distinct.keys) == len(self.programs) * self.op.operands[0].type.size


def _are_equal(ours: np.ndarray | None, theirs: np.ndarray | None) -> bool:
    if ours is None or theirs is None or ours is theirs:
        return ours is theirs
    return len(ours) == len(theirs) and not np.count_nonzero(ours != theirs)


@dataclass(frozen=True)
class Meetings:
    """Pairs of lanes, one from each of two executions, that touch one element in one program."""

    programs: np.ndarray
    first: np.ndarray  # the positions in the earlier access's tensor, flattened
    second: np.ndarray
    cells: np.ndarray  # see `_LaneSet`; of the later execution


def _lanes_against(ours: Execution, theirs: Execution) -> _LaneSet:
    """The lanes to compare. Beside a masked store, a load's repeats are usually clamped padding."""
    if use_of(ours.op) is Use.READ and ours.lanes.distinct is not ours.lanes:
        return ours.lanes if theirs.fills_its_tensor else ours.lanes.distinct
    return ours.lanes.distinct


def _matches(few: np.ndarray, many: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of all pairs of equal keys in two sorted arrays."""
    starts = many.searchsorted(few)
    counts = many.searchsorted(few, "right") - starts
    in_few = np.arange(len(few)).repeat(counts)
    return in_few, np.arange(len(in_few)) + (starts + counts - counts.cumsum())[in_few]


def meetings(
    before: Execution, now: Execution, suspect: np.ndarray, is_open: np.ndarray
) -> Meetings:
    """The lanes that meet at the `suspect` cells of `now`, in the programs that `is_open` flags."""
    first, second = _lanes_against(before, now), _lanes_against(now, before)
    if len(first.keys) < len(second.keys):
        in_first, in_second = _matches(first.keys, second.keys)
    else:
        in_second, in_first = _matches(second.keys, first.keys)
    counts = suspect.ravel()[second.cells[in_second]]
    counts &= is_open[second.keys[in_second] >> _ELEMENT_BITS]
    first, second = first[in_first[counts]], second[in_second[counts]]
    return Meetings(second.keys >> _ELEMENT_BITS, first.positions, second.positions, second.cells)
