"""Turn the sizes that were seen into params: those that were always equal become one."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final

from kernelgauge.model.options import Size
from kernelgauge.tools.capture.draft import Draft, Extent, Param

MOST_ELEMENTS: Final = 1 << 18  # of a tensor, with every size at the top of its range
_BEYOND: Final = (
    2.1  # A range ends at this many times the largest size seen: two blocks and a tail.
)
_LEAST_TOP: Final = 3
_SHORT_ROW: Final = 4  # A constant last size up to this is a structure, like a box's corners.
_HEAD: Final = 256  # A last size up to this may be a head's, which picks the kernel's tiles.
_MOST_FACTOR: Final = 8
# Sizes of chunks, and of groups that share a scale.
_BLOCKS: Final = tuple(1 << at for at in range(1, 9))
_LONG: Final = 16  # sizes above this are rarely neighbours by chance

Sizes = Sequence[int | None]  # in each call; None where it had no such tensor


@dataclass(frozen=True)
class Dimension:
    names: tuple[str, ...]  # for a param, best first; some may be empty
    seen: tuple[int | None, ...]
    is_last: bool
    of_first: bool  # of the call's first tensor
    of_offsets: bool = False
    apart: int = 0  # dimensions with the same number here get a param of their own
    is_related: bool = False  # it may follow from other sizes by arithmetic


def _known(sizes: Sizes) -> set[int]:
    return {size for size in sizes if size is not None}


def _is_broadcast(seen: Sizes, full: Sizes) -> bool:
    """Whether it is the other size in some calls, and 1 in the rest."""
    pairs = [(size, other) for size, other in zip(seen, full, strict=True) if size and other != 1]
    return {size == other for size, other in pairs} == {True, False} and all(
        size in (1, other) for size, other in pairs
    )


def _block_size(seen: Sizes, full: Sizes) -> int | None:
    """The block size, if `seen` counts the blocks of `full` and is not just a small fraction."""
    pairs = [(count, other) for count, other in zip(seen, full, strict=True) if count is not None]
    if len(_known(seen)) <= 1 or max(_known(seen)) <= 2:
        return None
    for block in _BLOCKS:
        if all(other is not None and count == -(-other // block) for count, other in pairs):
            if block > _MOST_FACTOR or any(count * block != other for count, other in pairs):
                return block
    return None


class Extents:
    def __init__(
        self, draft: Draft, dimensions: Sequence[Dimension], integers: Mapping[str, Sizes]
    ) -> None:
        """`integers` has each input's value in every call, or 0 or None if that is no integer."""
        self._draft, self._dimensions, self._integers = draft, dimensions, integers
        self._sizes: list[Param] = []
        self._apart: dict[int, Extent] = {}
        self._rows: set[str] = set()  # the params of last dimensions
        self.of: dict[Dimension, Extent] = {}

        def rank(dimension: Dimension) -> tuple[int, ...]:
            """Smaller sizes come first, so that larger ones can be their multiples."""
            follows = self._may_broadcast(dimension) or self._may_count_blocks(dimension)
            return dimension.apart, follows, None in dimension.seen, max(_known(dimension.seen))

        for dimension in sorted(dimensions, key=rank):
            self.of[dimension] = self._extent(dimension)
            if dimension.is_last:
                self._rows.update(self.of[dimension].names)
        order = [name for dimension in dimensions for name in self.of[dimension].names]
        draft.params = {name: draft.params[name] for name in (*order, *draft.params)}

    def _alike(self, dimension: Dimension) -> list[Dimension]:
        key = dimension.seen, dimension.apart
        return [other for other in self._dimensions if (other.seen, other.apart) == key]

    def _may_broadcast(self, dimension: Dimension) -> bool:
        return not any(other.of_first for other in self._alike(dimension)) and any(
            _is_broadcast(dimension.seen, other.seen) for other in self._dimensions
        )

    def _may_count_blocks(self, dimension: Dimension) -> bool:
        return not any(
            other.of_first or other.of_offsets for other in self._alike(dimension)
        ) and any(_block_size(dimension.seen, other.seen) for other in self._dimensions)

    def _add_size(self, names: Sequence[str], seen: Sizes) -> str:
        self._sizes.append(self._draft.add_param(names, list(seen), is_size=True))
        return self._sizes[-1].name

    def _new(self, dimension: Dimension, seen: Sizes) -> Extent:
        columns = itertools.zip_longest(*(other.names for other in self._alike(dimension)))
        names = [name for column in columns for name in column if name]
        return Extent((self._add_size(names, seen),))

    def _extent(self, dimension: Dimension) -> Extent:
        if dimension.apart:
            if dimension.apart not in self._apart:
                self._apart[dimension.apart] = self._new(dimension, dimension.seen)
            return self._apart[dimension.apart]
        values = _known(dimension.seen)
        if len(values) == 1 and not dimension.of_offsets:
            [only] = values
            if only <= (
                _SHORT_ROW if all(other.is_last for other in self._alike(dimension)) else 1
            ):
                return Extent(factor=only)
        more = int(dimension.of_offsets)  # there is one more of them than there are segments
        seen = [None if size is None else size - more for size in dimension.seen]
        found = self._first_with(seen, self.candidates(products=False))
        if found is None and dimension.is_related:
            found = self.matching(seen) or self._broadcast(dimension) or self._one_more(dimension)
            found = found or self._times_input(seen) or self._blocks(dimension)
        return (found or self._new(dimension, seen)).plus(more)

    def _blocks(self, dimension: Dimension) -> Extent | None:
        if not self._may_count_blocks(dimension):
            return None
        for extent in self.of.values():
            if extent == Extent(extent.names, extent.factor):
                if block := _block_size(dimension.seen, self.values_of(extent)):
                    return replace(extent, divisor=block)
        return None

    def _times_input(self, seen: Sizes) -> Extent | None:
        """Match a size times an integer input, as tokens times `topk`. The input becomes a size."""
        for (name, factors), size in itertools.product(self._integers.items(), self._sizes):
            varies = all(factors) and len(_known(factors)) > 1 and set(size.seen) != {1}
            products = [a and b and a * b for a, b in zip(size.seen, factors, strict=True)]
            if varies and products == list(seen):
                return Extent((size.name, self._add_size([name], factors)))
        return None

    def _one_more(self, dimension: Dimension) -> Extent | None:
        """A buffer with one more column than a long size has it on purpose, even in one call."""
        if min(_known(dimension.seen)) <= _LONG or any(
            other.of_first or other.of_offsets for other in self._alike(dimension)
        ):
            return None
        found = self.matching([size and size - 1 for size in dimension.seen])
        return found and found.plus(1)

    def _broadcast(self, dimension: Dimension) -> Extent | None:
        if not self._may_broadcast(dimension):
            return None
        for extent in self.candidates(products=False):
            if _is_broadcast(dimension.seen, full := self.values_of(extent)):
                pairs = zip(dimension.seen, full, strict=True)
                codes = [
                    str(size == other) if size and other != 1 else None for size, other in pairs
                ]
                flag = self._draft.choice([f"full_{dimension.names[-1]}"], codes)
                return replace(extent, flag=flag)
        return None

    def candidates(self, *, products: bool) -> Iterator[Extent]:
        names = [param.name for param in self._sizes]
        yield from (Extent((name,)) for name in names)
        if products:
            yield from (Extent(pair) for pair in itertools.combinations(names, 2))

    def values_of(self, extent: Extent) -> list[int | None]:
        columns = {name: self._draft.params[name].seen for name in extent.names}
        rows = (
            {name: seen[at] for name, seen in columns.items()} for at in range(self._draft.calls)
        )
        return [None if None in row.values() else extent.at(row) for row in rows]

    def _first_with(self, seen: Sizes, extents: Iterable[Extent]) -> Extent | None:
        for extent in extents:
            pairs = zip(seen, self.values_of(extent), strict=True)
            if all(size in (None, value) for size, value in pairs):
                return extent
        return None

    def matching(self, seen: Sizes) -> Extent | None:
        """An extent with these values. Only sizes that vary suggest arithmetic."""
        singles = list(self.candidates(products=False))
        extents = list(singles)
        if len(_known(seen)) > 1:
            for single in singles:
                extents += [Extent(single.names, factor) for factor in range(2, _MOST_FACTOR + 1)]
            extents += [single.plus(1) for single in singles]
            extents += self.candidates(products=True)
        return self._first_with(seen, extents)

    def of_integer(self, seen: Sizes) -> Extent | None:
        """Match an integer input that equals a tensor's size, or a product of two of its sizes."""
        extents = list(self.candidates(products=False))
        if len(_known(seen)) > 1:
            for shape in self._draft.shapes.values():
                extents += [extent for extent in shape if extent.names and not extent.flag]
                plain = [extent.names for extent in shape if extent == Extent(extent.names)]
                extents += [Extent(a + b) for a, b in itertools.combinations(plain, 2)]
        return self._first_with(seen, extents)

    def set_ranges(self, shapes: Sequence[Sequence[Extent]]) -> None:
        """End each range beyond what was seen, or lower in proportion if a tensor is too large."""
        tops = {
            param.name: max(round(param.values[-1] * _BEYOND), _LEAST_TOP + 2)
            for param in self._sizes
        }
        floors = {
            param.name: param.values[0] + 1
            if param.name in self._rows and param.values[0] <= _HEAD
            else _LEAST_TOP
            for param in self._sizes
        }
        for shape in shapes:
            names = {name for extent in shape for name in extent.names}
            while math.prod(extent.at(tops) for extent in shape) > MOST_ELEMENTS:
                lower = {name: max(int(tops[name] ** 0.98), floors[name]) for name in names}
                if all(lower[name] >= tops[name] for name in names):
                    break
                tops |= {name: min(top, tops[name]) for name, top in lower.items()}
        for param in self._sizes:
            param.size = Size(min(param.values[0], 1), tops[param.name], 1)


def narrower(param: Param, refused: int) -> Size | None:
    """The widest range that has the sizes seen and not the `refused` one, if there is any."""
    assert param.size is not None
    now, least, step = param.size, max(param.values[0], 1), math.gcd(*param.values)
    lows = [Size(low, now.high, 1) for low in (1, 2, 16, least) if low <= min(least, now.high // 2)]
    steps = [
        multiple
        for multiple in sorted({2, 4, 8, 16, 32, 64, 128, step})
        if multiple > 1 and step % multiple == 0
    ]
    multiples = [
        Size(multiple, max(now.high // multiple, 2) * multiple, multiple) for multiple in steps
    ]
    later = (
        size
        for size in lows + multiples
        if (size.multiple_of, size.low) > (now.multiple_of, now.low)
    )
    return next((size for size in later if refused not in size), None)
