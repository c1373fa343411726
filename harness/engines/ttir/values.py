"""The values that a batch of programs computes with.

A number is an array whose first axis runs over the programs and whose other axes are the tensor's.
Any axis along which the value does not change may have length 1, so splats and broadcasts are free
and what all programs share is computed once. Arrays are never changed in place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelgauge.engines.core.addresses import Address
from kernelgauge.engines.core.arrays import Shape, common_shape, spread


@dataclass(slots=True, eq=False)
class Marked:
    """A value of which some elements cannot be trusted, such as those that nobody wrote."""

    value: Any
    mark: np.ndarray  # int64: 0 for a valid element, else a code for the mark's origin


def unmark(value: Any) -> tuple[Any, np.ndarray | None]:
    return (value.value, value.mark) if type(value) is Marked else (value, None)


def with_mark(value: Any, mark: np.ndarray | None) -> Any:
    return Marked(value, mark) if mark is not None and mark.any() else value


def rank(value: Any) -> int:
    return value.offset.ndim if type(value) is Address else value.ndim


def spread_tile(x: np.ndarray, shape: Shape) -> np.ndarray:
    """`x` with the tensor's axes at full length, and the programs' axis as it is."""
    return spread(x, (len(x), *shape))


def combine(arrange: Callable[..., np.ndarray], *values: Any, keep_lane: bool = False) -> Any:
    """Apply a function that only moves elements about, to numbers and pointers alike."""
    first = values[0]
    if type(first) is not Address:
        return arrange(*values)
    layout = (first.lane, first.unit)
    if not keep_lane or any((value.lane, value.unit) != layout for value in values):
        unit = min(value.unit for value in values)
        values = tuple(value.expanded(unit) for value in values)
        first = values[0]
    origin = first.origin
    if any(type(value.origin) is not int or value.origin != origin for value in values):
        ones = (1,) * first.offset.ndim
        origin = arrange(
            *(
                np.full(ones, value.origin) if type(value.origin) is int else value.origin
                for value in values
            )
        )
    offset = arrange(*(value.offset for value in values))
    return Address(origin, offset, first.unit, first.lane, first.width)


def take(value: Any, rows: np.ndarray, size: int) -> Any:
    """The part of a value that belongs to some of a batch's `size` programs."""
    kind = type(value)
    if kind is np.ndarray:
        return value[rows] if len(value) == size else value
    if kind is Address:
        origin, offset = take(value.origin, rows, size), take(value.offset, rows, size)
        return Address(origin, offset, value.unit, value.lane, value.width)
    if kind is Marked:
        return with_mark(take(value.value, rows, size), take(value.mark, rows, size))
    return value


def merge(rows: Sequence[np.ndarray], parts: Sequence[Any], size: int) -> Any:
    """Undo `take`: one value for `size` programs, from the parts that groups of them computed."""
    if all(part is parts[0] for part in parts) or any(part is None for part in parts):
        return parts[0]

    def interleave(*arrays: np.ndarray) -> np.ndarray:
        whole = np.empty((size, *common_shape(*(x.shape[1:] for x in arrays))), arrays[0].dtype)
        for where, x in zip(rows, arrays, strict=True):
            whole[where] = x
        return whole

    values, marks = zip(*map(unmark, parts), strict=True)
    merged = combine(interleave, *values, keep_lane=True)
    if all(mark is None for mark in marks):
        return merged
    unmarked = np.zeros((1,) * rank(merged), np.int64)
    return Marked(merged, interleave(*(unmarked if mark is None else mark for mark in marks)))
