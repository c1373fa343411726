"""Turns the pointers and mask of an access into runs of consecutive elements.

A run is copied, bounds-checked and race-checked as a whole. An access with no such structure
becomes runs of one element each, so there is only one way to touch memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Final

import numpy as np

from kernelgauge.engines.core.addresses import Address
from kernelgauge.engines.core.arrays import Shape, common_shape, spread
from kernelgauge.engines.core.memory import Memory, Region

# Each distinct run length is a separate copy. With more, single elements are quicker.
_MOST_LENGTHS: Final = 6


@lru_cache(maxsize=512)
def _blob(nbytes: int) -> np.dtype:
    return np.dtype(f"V{nbytes}")


@dataclass(slots=True, eq=False)
class Runs:
    """Runs of one length in one region."""

    region: Region
    starts: np.ndarray  # in elements of the access, from the start of the storage
    length: int
    rows: np.ndarray | None  # which rows of the footprint they are; None for all
    low: int = 0  # the first element of any
    high: int = 0  # just past the last
    _disjoint: bool | None = None

    def __post_init__(self) -> None:
        starts = self.starts  # on few elements, `argmin` is several times as quick as `min`
        self.low = starts.item(starts.argmin())
        self.high = starts.item(starts.argmax()) + self.length

    def _windows(self, data: np.ndarray, size: int) -> np.ndarray:
        """Every possible run as one item, so that indexing copies each in one go."""
        count = data.nbytes // size - self.length + 1
        return np.ndarray(count, _blob(self.length * size), data, 0, (size,))

    def gather(self, data: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Copy the runs out of `data`, one to a row."""
        if self.length == 1:
            return np.ndarray(data.nbytes // dtype.itemsize, dtype, data).take(self.starts)[:, None]
        return self._windows(data, dtype.itemsize)[self.starts].view(dtype).reshape(-1, self.length)

    def scatter(self, data: np.ndarray, values: np.ndarray) -> None:
        size = values.itemsize
        if self.length == 1:
            np.ndarray(data.nbytes // size, values.dtype, data)[self.starts] = values[:, 0]
            return
        if values.strides[1] != size:
            values = np.ascontiguousarray(values)
        self._windows(data, size)[self.starts] = values.view(_blob(self.length * size))[:, 0]

    def are_disjoint(self) -> bool:
        if self._disjoint is None:
            self._disjoint = len(self.starts) == 1 or self._test_disjoint()
        return self._disjoint

    def elements(self) -> np.ndarray:
        """The index of every element, in an array shaped like `gather`'s."""
        return self.starts[:, None] + np.arange(self.length)

    def _test_disjoint(self) -> bool:
        starts = self.starts
        if len(starts) * self.length > self.high - self.low:
            return False
        if not np.count_nonzero(starts[1:] - starts[:-1] < self.length):
            return True
        starts = np.sort(starts)
        return not np.count_nonzero(starts[1:] - starts[:-1] < self.length)

    def first(self, flags: np.ndarray) -> tuple[int, int]:
        """The run and the element of the first flag that is set, in an array like `gather`'s."""
        run, column = divmod(int(flags.argmax()), flags.shape[1])
        return run, int(self.starts[run]) + column


@dataclass(slots=True, eq=False)
class Footprint:
    """An access as a table, with a row for each run and the lane axis moved last."""

    shape: Shape  # of the rows: the programs' axis first, and 1 for the lane axis, last
    lane: int
    width: int
    unit: int  # bytes per step of the runs' starts
    groups: list[Runs]

    def turned(self, x: np.ndarray) -> np.ndarray:
        return x.swapaxes(self.lane, -1) if self.lane else x[..., None]

    def table(self, x: np.ndarray) -> np.ndarray:
        """A tensor of the access's shape, laid out like the footprint."""
        return spread(self.turned(x), (*self.shape[:-1], self.width)).reshape(-1, self.width)

    def tensor(self, pieces: Sequence[np.ndarray], fill: np.ndarray) -> np.ndarray:
        """The tensor whose active elements are `pieces`, one for each group."""
        if len(pieces) == 1 and self.groups[0].rows is None and pieces[0].shape[1] == self.width:
            table = pieces[0]
        else:
            table = np.zeros((math.prod(self.shape), self.width), fill.dtype)
            if any(fill.tobytes()):
                table[...] = fill
            for runs, piece in zip(self.groups, pieces, strict=True):
                table[slice(None) if runs.rows is None else runs.rows, : runs.length] = piece
        if self.lane:
            return table.reshape((*self.shape[:-1], self.width)).swapaxes(self.lane, -1)
        return table.reshape(self.shape[:-1])

    def programs(self, runs: Runs) -> np.ndarray:
        """For each run, the row of the batch that it belongs to."""
        rows = np.arange(len(runs.starts)) if runs.rows is None else runs.rows
        return rows // math.prod(self.shape[1:])


def piece_of(table: np.ndarray, runs: Runs) -> np.ndarray:
    return table[slice(None) if runs.rows is None else runs.rows, : runs.length]


def _lengths(mask: np.ndarray, active: int) -> np.ndarray | None:
    """How many lanes each row of a mask keeps, if those are always its first ones."""
    if mask.shape[-1] == mask.size:
        kept = np.count_nonzero(mask.reshape(-1)[:active]) == active
        return np.array(active, ndmin=mask.ndim) if kept else None
    lengths = mask.argmin(-1, keepdims=True)
    lengths[(lengths == 0) & mask[..., :1]] = mask.shape[-1]
    return lengths if np.add.reduce(lengths, None) == active else None


def footprint(
    memory: Memory, address: Address, mask: np.ndarray | None, extent: Shape | None = None
) -> Footprint:
    """Split an access into runs.

    With `extent`, there are rows for a tensor of that shape, even where pointers repeat.
    """
    lane, width = address.lane, address.width if address.lane else 1
    shape = address.offset.shape if extent is None else common_shape(address.offset.shape, extent)
    active = -1 if mask is None else int(np.count_nonzero(mask))
    if mask is not None and active in (0, mask.size):
        mask = None
    elif mask is not None:
        shape = common_shape(shape, mask.shape)
    rows_shape = [*shape, 1]
    if lane:
        rows_shape = list(shape)
        rows_shape[lane], rows_shape[-1] = shape[-1], 1
    result = Footprint(tuple(rows_shape), lane, width, address.unit, [])
    if not active:
        return result

    def by_row(x: np.ndarray) -> np.ndarray:
        return spread(x, result.shape).reshape(-1)

    selections: list[tuple[np.ndarray | None, int]] = [(None, width)]
    if mask is not None and (turned := result.turned(mask)).shape[-1] == 1:
        selections = [(by_row(turned).nonzero()[0], width)]
    elif mask is not None:
        lengths = _lengths(turned, active)
        if lengths is not None and lengths.size == 1:
            selections = [(None, active)]
        else:
            distinct = [] if lengths is None else np.bincount(lengths.ravel()).nonzero()[0].tolist()
            if lengths is None or len(distinct) > _MOST_LENGTHS:
                return footprint(memory, address.expanded(), mask, extent)
            lengths = by_row(lengths)
            selections = [((lengths == n).nonzero()[0], n) for n in distinct if n]

    starts = by_row(result.turned(address.offset))
    for rows, length in selections:
        if isinstance(address.origin, int):
            chosen = starts if rows is None else starts[rows]
            result.groups.append(Runs(memory.regions[address.origin], chosen, length, rows))
            continue
        rows = np.arange(len(starts)) if rows is None else rows
        origins = by_row(result.turned(address.origin))[rows]
        for origin in np.unique(origins):
            own = rows[origins == origin]
            result.groups.append(Runs(memory.regions[origin], starts[own], length, own))
    return result
