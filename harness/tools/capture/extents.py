"""Turn the sizes that were seen into params: those that were always equal become one."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final

from kernelgauge.model.options import Size
from kernelgauge.tools.capture.draft import Draft, Extent, Param

MOST_ELEMENTS: Final = 1 << 18  # of a tensor, with every size at the top of its range
_BEYOND: Final = 2.1  # times the largest size seen: two blocks of that size, and a tail
_LEAST_TOP: Final = 3
_SHORT_ROW: Final = 4  # a last dimension this short that never varies is a structure, like a box's
_HEAD: Final = 256  # one this short is a head's size, and picks the kernel's tiles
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
    return {one for one in sizes if one is not None}


def _is_broadcast(seen: Sizes, full: Sizes) -> bool:
    """Whether it is the other size in some calls, and 1 in the rest."""
    pairs = [(one, other) for one, other in zip(seen, full, strict=True) if one and other != 1]
    return {one == other for one, other in pairs} == {True, False} and all(
        one in (1, other) for one, other in pairs
    )


def _block_size(seen: Sizes, full: Sizes) -> int | None:
    """If these count the blocks of the other size, and that is no small multiple of them."""
    pairs = [(one, other) for one, other in zip(seen, full, strict=True) if one is not None]
    for block in _BLOCKS if len(_known(seen)) > 1 and max(_known(seen)) > 2 else ():
        if all(other is not None and one == -(-other // block) for one, other in pairs):
            if block > _MOST_FACTOR or any(one * block != other for one, other in pairs):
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

        def turn(one: Dimension) -> tuple[int, ...]:
            """The smaller first, so that the larger can be their multiples."""
            follows = self._may_broadcast(one) or self._may_count_blocks(one)
            return one.apart, follows, None in one.seen, max(_known(one.seen))

        for one in sorted(dimensions, key=turn):
            self.of[one] = self._extent(one)
            self._rows.update(self.of[one].names if one.is_last else ())
        order = [name for one in dimensions for name in self.of[one].names]
        draft.params = {name: draft.params[name] for name in (*order, *draft.params)}

    def _alike(self, dimension: Dimension) -> list[Dimension]:
        key = dimension.seen, dimension.apart
        return [one for one in self._dimensions if (one.seen, one.apart) == key]

    def _may_broadcast(self, dimension: Dimension) -> bool:
        return not any(one.of_first for one in self._alike(dimension)) and any(
            _is_broadcast(dimension.seen, one.seen) for one in self._dimensions
        )

    def _may_count_blocks(self, dimension: Dimension) -> bool:
        return not any(one.of_first or one.of_offsets for one in self._alike(dimension)) and any(
            _block_size(dimension.seen, one.seen) for one in self._dimensions
        )

    def _add_size(self, names: Sequence[str], seen: Sizes) -> str:
        self._sizes.append(self._draft.add_param(names, list(seen), is_size=True))
        return self._sizes[-1].name

    def _new(self, dimension: Dimension, seen: Sizes) -> Extent:
        columns = itertools.zip_longest(*(one.names for one in self._alike(dimension)))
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
            if only <= (_SHORT_ROW if all(one.is_last for one in self._alike(dimension)) else 1):
                return Extent(factor=only)
        more = int(dimension.of_offsets)  # there is one more of them than there are segments
        seen = [None if one is None else one - more for one in dimension.seen]
        found = self._first_with(seen, self.candidates(products=False))
        if found is None and dimension.is_related:
            found = self.matching(seen) or self._broadcast(dimension) or self._one_more(dimension)
            found = found or self._times_input(seen) or self._blocks(dimension)
        return (found or self._new(dimension, seen)).plus(more)

    def _blocks(self, dimension: Dimension) -> Extent | None:
        for extent in list(self.of.values()) if self._may_count_blocks(dimension) else ():
            if extent == Extent(extent.names, extent.factor):
                if block := _block_size(dimension.seen, self.values_of(extent)):
                    return replace(extent, divisor=block)
        return None

    def _times_input(self, seen: Sizes) -> Extent | None:
        """A size times an integer input that varies, as tokens times `topk`, makes that a size."""
        for (name, factors), size in itertools.product(self._integers.items(), self._sizes):
            is_telling = all(factors) and len(_known(factors)) > 1 and set(size.seen) != {1}
            products = [a and b and a * b for a, b in zip(size.seen, factors, strict=True)]
            if is_telling and products == list(seen):
                return Extent((size.name, self._add_size([name], factors)))
        return None

    def _one_more(self, dimension: Dimension) -> Extent | None:
        """A buffer with one more column than a long size has it on purpose, even in one call."""
        if min(_known(dimension.seen)) <= _LONG or any(
            one.of_first or one.of_offsets for one in self._alike(dimension)
        ):
            return None
        found = self.matching([one and one - 1 for one in dimension.seen])
        return found and found.plus(1)

    def _broadcast(self, dimension: Dimension) -> Extent | None:
        for extent in self.candidates(products=False) if self._may_broadcast(dimension) else ():
            if _is_broadcast(dimension.seen, full := self.values_of(extent)):
                pairs = zip(dimension.seen, full, strict=True)
                codes = [str(one == other) if one and other != 1 else None for one, other in pairs]
                flag = self._draft.choice([f"full_{dimension.names[-1]}"], codes)
                return replace(extent, flag=flag)
        return None

    def candidates(self, *, products: bool) -> Iterator[Extent]:
        names = [one.name for one in self._sizes]
        yield from (Extent((name,)) for name in names)
        yield from (Extent(pair) for pair in itertools.combinations(names, 2) if products)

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
        """For an integer input that gave a tensor's size, or the product of two of its sizes."""
        extents = list(self.candidates(products=False))
        if len(_known(seen)) > 1:
            for shape in self._draft.shapes.values():
                extents += [extent for extent in shape if extent.names and not extent.flag]
                plain = [extent.names for extent in shape if extent == Extent(extent.names)]
                extents += [Extent(a + b) for a, b in itertools.combinations(plain, 2)]
        return self._first_with(seen, extents)

    def set_ranges(self, shapes: Sequence[Sequence[Extent]]) -> None:
        """Beyond what was seen; or, where that is too large, smaller in the same proportions."""
        tops = {
            one.name: max(round(one.values[-1] * _BEYOND), _LEAST_TOP + 2) for one in self._sizes
        }
        floors = {
            one.name: one.values[0] + 1
            if one.name in self._rows and one.values[0] <= _HEAD
            else _LEAST_TOP
            for one in self._sizes
        }
        for shape in shapes:
            names = {name for extent in shape for name in extent.names}
            while math.prod(extent.at(tops) for extent in shape) > MOST_ELEMENTS:
                lower = {name: max(int(tops[name] ** 0.98), floors[name]) for name in names}
                if all(lower[name] >= tops[name] for name in names):
                    break
                tops |= {name: min(top, tops[name]) for name, top in lower.items()}
        for one in self._sizes:
            one.size = Size(min(one.values[0], 1), tops[one.name], 1)


def narrower(param: Param, refused: int) -> Size | None:
    """The widest range that has the sizes seen and lacks this one. None: only those seen."""
    assert param.size is not None
    now, least, step = param.size, max(param.values[0], 1), math.gcd(*param.values)
    lows = [Size(low, now.high, 1) for low in (1, 2, 16, least) if low <= min(least, now.high // 2)]
    steps = [one for one in sorted({2, 4, 8, 16, 32, 64, 128, step}) if one > 1 and step % one == 0]
    multiples = [Size(one, max(now.high // one, 2) * one, one) for one in steps]
    later = (
        one for one in lows + multiples if (one.multiple_of, one.low) > (now.multiple_of, now.low)
    )
    return next((one for one in later if refused not in one), None)
