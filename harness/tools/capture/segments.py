"""Integers that cut a size into segments, as for packed sequences or the tokens of each expert.

One call may give the same cuts in several forms, which must agree in every case: offsets, starts,
ends, lengths and the longest length. So the builder makes the offsets once, and derives the rest.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from kernelgauge.tools.capture.draft import Draft
from kernelgauge.tools.capture.extents import Extents
from kernelgauge.tools.capture.seen import SeenTensor

Column = Sequence[SeenTensor | None]  # in each call
Numbers = tuple[int | None, ...]  # likewise

_LEAST_TOTAL: Final = 8  # a few small indices add up to a size below this by chance
OFFSETS, STARTS, ENDS, LENGTHS = "{}", "{}[:-1]", "{}[1:]", "{}.diff()"  # code, from offsets


@dataclass(frozen=True)
class Cuts:
    counts: Numbers
    totals: Numbers
    longest: Numbers


def _cuts_as(form: str, column: Column) -> Cuts | None:
    """The cuts that these integers are, if they have this form in every call."""

    def facts(tensor: SeenTensor) -> tuple[int, int, int] | None:
        if (
            tensor.is_float
            or len(tensor.shape) != 1
            or tensor.padding is not None
            or tensor.low < 0
        ):
            return None
        [count], low, high = tensor.shape, int(tensor.low), int(tensor.high)
        is_range = tensor.is_distinct and high < count
        if is_range or not count or tensor.dtype == "bool":
            return None
        if form == LENGTHS:
            return count, tensor.total, high
        if tensor.is_sorted and form == OFFSETS and low == 0 and count > 1:
            return count - 1, high, tensor.longest_step
        if tensor.is_sorted and form == ENDS and (low < high or count == 1):
            return count, high, max(low, tensor.longest_step)
        return None

    found = [facts(tensor) if tensor else (None, None, None) for tensor in column]
    return None if None in found else Cuts(*zip(*filter(None, found), strict=True))


def _are_starts(column: Column, cuts: Cuts) -> bool:
    def are(tensor: SeenTensor, count: int | None, total: int | None, longest: int | None) -> bool:
        is_rising = not tensor.is_float and tensor.is_sorted and tensor.low == 0
        last = (total or 0) - tensor.high
        return is_rising and tensor.shape == (count,) and max(last, tensor.longest_step) == longest

    calls = zip(column, cuts.counts, cuts.totals, cuts.longest, strict=True)
    return all(are(tensor, *facts) for tensor, *facts in calls if tensor)


def _agree(first: Numbers, second: Numbers) -> bool:
    return all(number in (None, other) for number, other in zip(first, second, strict=True))


class Segments:
    def __init__(self, tensors: Mapping[str, Column], no_empty: bool = False) -> None:
        self._tensors, self._no_empty = tensors, no_empty
        self._names: dict[Cuts, str] = {}
        self._forms: dict[str, tuple[Cuts, str]] = {}  # by path
        for form in (OFFSETS, LENGTHS, ENDS):
            self._forms = dict(self._having(form)) | self._forms
        for cuts, form in list(self._forms.values()):
            starts = (path for path, column in tensors.items() if _are_starts(column, cuts))
            self._forms |= {path: (cuts, STARTS) for path in starts if form == LENGTHS}

    def _packed_sizes(self) -> Iterator[Numbers]:
        """The sizes that segments may be packed along: a tensor's first, or the one after a 1."""
        for at, column in enumerate(self._tensors.values()):
            shapes = [tensor.shape for tensor in column if tensor]
            least_rank = 1 if at == 0 else 2  # A vector after the first tensor is a weight.
            if len(shapes[0]) >= least_rank:
                is_batch_of_one = len(shapes[0]) > 1 and all(shape[0] == 1 for shape in shapes)
                axis = 1 if is_batch_of_one else 0
                yield tuple(tensor.shape[axis] if tensor else None for tensor in column)

    def _having(self, form: str) -> Iterator[tuple[str, tuple[Cuts, str]]]:
        """The tensors that hold cuts in this form, by path.

        Rising integers that exceed their own count are offsets, since sorted ids seldom do that.
        Anything else needs several segments, and a total that is the size of some tensor.
        """
        for path, column in self._tensors.items():
            if (cuts := _cuts_as(form, column)) is None:
                continue
            is_packed = any((total or 0) >= _LEAST_TOTAL for total in cuts.totals) and any(
                _agree(cuts.totals, size) for size in self._packed_sizes()
            )
            is_evident = form == OFFSETS and all(
                tensor.high >= tensor.shape[0] for tensor in column if tensor
            )
            if is_evident or (is_packed and any((count or 0) > 1 for count in cuts.counts)):
                yield path, (cuts, form)

    def __contains__(self, path: str) -> bool:
        return path in self._forms

    def are_offsets(self, path: str) -> bool:
        return path in self._forms and self._forms[path][1] == OFFSETS

    def _code(self, template: str, cuts: Cuts, draft: Draft, extents: Extents) -> str | None:
        if (total := extents.matching(cuts.totals)) is None:
            return None
        if cuts not in self._names:
            path = next(path for path, (own, _) in self._forms.items() if own == cuts)
            count = draft.shapes[path][0]
            if self.are_offsets(path):
                count = count.plus(-1)
            self._names[cuts] = name = draft.free_name(["offsets", f"{path}_offsets"])
            draft.variables[name] = f"make.offsets({count}, {total})"
            if self._no_empty:
                spare = f"{total.as_factor()} - {count.as_factor()}"
                draft.variables[name] = (
                    f"make.offsets({count}, {spare}) + torch.arange({count.plus(1)})"
                )
                draft.conditions.append(f"{count} <= {total}")
                draft.remark(path.partition("[")[0], "Narrowed: the op raises on an empty segment.")
        return template.format(self._names[cuts])

    def tensor(self, path: str, draft: Draft, extents: Extents) -> str | None:
        """The code for this tensor in int64, if it holds cuts in some form."""
        if path not in self._forms:
            return None
        cuts, form = self._forms[path]
        return self._code(form, cuts, draft, extents)

    def with_longest(self, path: str, seen: Numbers) -> Cuts | None:
        """The cuts whose longest length this integer input is.

        Its name must have "max" in it, since a head's size could be that length by chance.
        """
        same = (cuts for cuts, _ in self._forms.values() if _agree(seen, cuts.longest))
        return next(same, None) if "max" in path.lower() else None

    def longest(self, path: str, seen: Numbers, draft: Draft, extents: Extents) -> str | None:
        """Code for an integer input, if it is the longest length of some cuts."""
        cuts = self.with_longest(path, seen)
        return self._code("int({}.diff().max())", cuts, draft, extents) if cuts else None
