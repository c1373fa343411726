"""From the calls that were seen to a draft that covers them, and more."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from kernelgauge.tools.capture.draft import Axis, Draft, Integers, Made
from kernelgauge.tools.capture.extents import Dimension, Extents
from kernelgauge.tools.capture.seen import Seen, SeenCall, SeenGroup, SeenTensor, SeenValue
from kernelgauge.tools.capture.segments import Segments
from kernelgauge.tools.capture.tensors import (
    float_tensor,
    integer_tensor,
    mask_tensor,
    recorded_tensor,
)

_CASE_DTYPES: Final = ("float32", "float16", "bfloat16", "float64")
_DIMENSIONS: Final = {1: ("n",), 2: ("rows", "cols"), 3: ("batch", "rows", "cols")}
_MOST_CHOICES: Final = 8  # more values of a number, as of a learning rate, are thinned out
_LEAST_SIZE: Final = 5  # a constant below this that equals a size does so by chance
_WORKLOADS: Final = 2

Column = list[Any]  # one argument, or one item of it, in each call


@dataclass(frozen=True)
class Guesses:
    """What only trying the op can tell."""

    apart: Sequence[Collection[Axis]] = ()  # each set of axes gets a param of its own
    related: tuple[Axis, ...] = ()  # these may follow from other sizes by arithmetic
    wrong_bounds: tuple[tuple[str, tuple[Axis, ...]], ...] = ()  # indices, and a size's axes
    no_empty: bool = False  # segments
    call: int | None = None  # the one to start from
    recorded: tuple[str, ...] = ()  # paths of integer tensors that stay as in that call
    tied: tuple[str, ...] = ()  # params that must then stay so too


Infer = Callable[[Guesses], Draft]


def _form(seen: Seen) -> object:
    if isinstance(seen, SeenGroup):
        return seen.opening, tuple((key, _form(item)) for key, item in seen.items)
    return (len(seen.shape), seen.is_float) if isinstance(seen, SeenTensor) else seen and "value"


def alike(calls: Sequence[SeenCall]) -> list[SeenCall]:
    """The calls of the commonest ranks and structures. Any argument may also be None."""
    forms = [tuple((name, _form(seen)) for name, seen in call.items()) for call in calls]
    chosen: dict[str, object] = {}
    accepted = set()
    for form, _ in Counter(forms).most_common():
        if all(one is None or chosen.get(name) in (None, one) for name, one in form):
            chosen |= {name: one for name, one in form if one is not None}
            accepted.add(form)
    return [call for call, form in zip(calls, forms, strict=True) if form in accepted]


def _items(path: str, column: Column) -> Iterator[tuple[str, str, Column]]:
    """Of a group: the code before each item, its path and its column."""
    for at, (key, _) in enumerate(next(filter(None, column)).items):
        yield key, f"{path}[{key.strip('=: ') or at}]", [one and one.items[at][1] for one in column]


def _tensors(path: str, column: Column) -> Iterator[tuple[str, Column]]:
    first = next(filter(None, column), None)
    if isinstance(first, SeenTensor):
        yield path, column
    for _, inner, items in _items(path, column) if isinstance(first, SeenGroup) else ():
        yield from _tensors(inner, items)


class Inference:
    def __init__(
        self,
        draft: Draft,
        calls: Sequence[SeenCall],
        guesses: Guesses | None = None,
        words: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """All calls have the same parameters. `words` name tensors' dimensions."""
        self._draft, self._words = draft, words or {}
        self._guesses = guesses = guesses or Guesses()
        self._apart = {axis: at + 1 for at, axes in enumerate(guesses.apart) for axis in axes}
        self._columns = {name: [call[name] for call in calls] for name in calls[0]}
        self._tensors = dict(one for item in self._columns.items() for one in _tensors(*item))
        self._segments = Segments(
            {path: one for path, one in self._tensors.items() if path not in guesses.recorded},
            guesses.no_empty,
        )
        self._integers = {
            name: tuple(getattr(one, "integer", 0) for one in column)
            for name, column in self._columns.items()
        }
        dimensions = {
            path: list(self._dimensions_of(path, column, is_first=not at))
            for at, (path, column) in enumerate(self._tensors.items())
        }
        everywhere = [one for dims in dimensions.values() for one in dims]
        self._extents = Extents(draft, everywhere, self._integers)
        draft.shapes = {
            path: [self._extents.of[one] for one in dims] for path, dims in dimensions.items()
        }

    def _dimensions_of(self, path: str, column: Column, is_first: bool) -> Iterator[Dimension]:
        rank, offsets = len(next(filter(None, column)).shape), self._segments.are_offsets(path)
        usual = _DIMENSIONS.get(rank) or [f"dim{at}" for at in range(rank)]
        cuts = path in self._segments
        theirs = () if cuts else self._words.get(path, ())
        for at, word in enumerate(("segments",) if cuts else usual):
            seen = tuple(one and one.shape[at] for one in column)
            is_telling = len(set(seen)) > 1 or (seen[0] or 0) >= _LEAST_SIZE
            given = [
                name
                for name, values in self._integers.items()
                if is_telling and values == seen and not self._segments.with_longest(name, seen)
            ]
            given += [theirs[at]] if len(theirs) == rank and theirs[at] else []
            own = word if is_first or cuts else f"{path.partition('[')[0]}_{word}"
            yield Dimension(
                (next(iter(given), ""), own, f"{path}_{word}"),
                seen,
                at == rank - 1 and not cuts,
                is_first,
                offsets,
                self._apart.get((path, at), 0),
                (path, at) in self._guesses.related,
            )

    def run(self) -> None:
        draft, tensors = self._draft, self._tensors
        self._extents.set_ranges(list(draft.shapes.values()))
        leading = [
            c for c in tensors.values() if all(one and one.dtype in _CASE_DTYPES for one in c)
        ]
        # The case's dtype is that of the first tensor whose dtype varies, or is narrow.
        leading.sort(key=lambda c: (len({one.dtype for one in c}) == 1, c[0].dtype == "float32"))
        draft.dtypes = [one.dtype for one in leading[0]] if leading else []
        changed = (
            path for path, column in tensors.items() if any(one and one.changed for one in column)
        )
        draft.mutates = list(dict.fromkeys(path.partition("[")[0] for path in changed))
        draft.inputs = {name: self._code(name, column) for name, column in self._columns.items()}
        sizes = [
            sum(math.prod(column[at].shape) for column in tensors.values() if column[at])
            for at in range(draft.calls)
        ]
        largest = sorted(set(sizes), reverse=True)[:_WORKLOADS]
        draft.workloads = [sizes.index(size) for size in largest if size]
        draft.integers = self._small_integers()
        if self._guesses.recorded:
            self._pin_to_call()

    def _small_integers(self) -> Integers:
        listed = {
            path: [len(one.integers) if one else 0 for one in column]
            for path, column in self._tensors.items()
            if any(one and one.integers for one in column)
        }
        return Integers(
            tuple(path for path in listed if path in self._segments),
            tuple(path for path in listed if path not in self._segments),
            tuple(map(sum, zip(*listed.values(), strict=True))),
        )

    def _recorded(self, path: str) -> SeenTensor | None:
        """The tensor as it must stay."""
        call = self._guesses.call
        seen = None if call is None else self._tensors[path][call]
        return seen if path in self._guesses.recorded and seen and seen.integers else None

    def _pin_to_call(self) -> None:
        draft, guesses = self._draft, self._guesses
        assert guesses.call is not None
        paths = list(filter(self._recorded, guesses.recorded))
        sizes = [name for path in paths for extent in draft.shapes[path] for name in extent.names]
        for name in (*sizes, *guesses.tied):
            draft.params[name].pin(guesses.call, f"Pinned with {', '.join(paths)}")
        for path in paths:
            said = "Pinned to one call: with generated integers the op raises."
            draft.remark(path.partition("[")[0], f"{said} Make them by their rule to check more.")
        draft.workloads = [guesses.call]

    def _code(self, path: str, column: Column, present: Column | None = None) -> list[str | Made]:
        """`present` is the column of the group that it is an item of."""
        first = next(filter(None, column), None)
        absent = [
            one is None and bool(at)
            for one, at in zip(column, present or [1] * len(column), strict=True)
        ]
        if isinstance(first, SeenTensor):
            parts = self._tensor(path, column)
        elif isinstance(first, SeenGroup):
            parts = self._group(path, column, first)
        else:
            values = [
                SeenValue("None") if gone else one for one, gone in zip(column, absent, strict=True)
            ]
            return [self._value(path, values)]
        if any(absent):
            flag = self._draft.choice([f"with_{path}"], [str(not gone) for gone in absent])
            parts.append(f" if {flag} else None")
        return parts

    def _group(self, path: str, column: Column, first: SeenGroup) -> list[str | Made]:
        self._import(first.module)
        items = [
            (key, self._code(inner, seen, column)) for key, inner, seen in _items(path, column)
        ]
        texts = {key + "".join(map(str, parts)) for key, parts in items}
        if first.opening == "[" and len(items) > 1 and len(texts) == 1:
            return ["[", *items[0][1], f" for _ in range({len(items)})]"]
        joined = [
            part
            for at, (key, parts) in enumerate(items)
            for part in (", " * bool(at) + key, *parts)
        ]
        return [first.opening, *joined, first.closing]

    def _import(self, module: str) -> None:
        self._draft.imports += [f"import {module}"] * (module not in ("", "torch"))

    def _dtype(self, path: str, codes: Sequence[str | None]) -> str:
        pairs = [
            (code, f"torch.{own}") for code, own in zip(codes, self._draft.dtypes, strict=False)
        ]
        if pairs and all(code in (None, own) for code, own in pairs):
            return "make.dtype"
        name = path if path.endswith("dtype") else f"{path}_dtype"
        if len({own for code, own in pairs if code == own}) < 2:
            return self._draft.choice([name], codes)
        # It is the case's, or else another, as a cache's is unless it is quantised.
        others = ["None" if code == own else code for code, own in pairs]
        return f"{self._draft.choice([name], others)} or make.dtype"

    def _value(self, path: str, column: Sequence[SeenValue | None]) -> str:
        draft, argument, seen = self._draft, path.partition("[")[0], list(filter(None, column))
        for one in seen:
            self._import(one.module)
        if unknown := next((one.unknown for one in seen if one.unknown), None):
            draft.remark(argument, f"EDIT: make a {unknown} here.")
            draft.edits.append(f"{path} is a {unknown}, which the builder must make")
            return "None"
        codes, integers = (
            [one.code if one else None for one in column],
            [one.integer for one in seen],
        )
        if seen and all(one.module == "torch" for one in seen):
            return self._dtype(path, codes)
        if (
            seen
            and None not in integers
            and (len(set(integers)) > 1 or (integers[0] or 0) >= _LEAST_SIZE)
        ):
            numbers = tuple(one.integer if one else None for one in column)
            if longest := self._segments.longest(path, numbers, draft, self._extents):
                return longest
            if extent := self._extents.of_integer(numbers):
                draft.scalars.append(extent)
                return str(extent)
        if len(values := list(dict.fromkeys(codes))) > _MOST_CHOICES and all(
            _is_number(one) for one in values
        ):
            kept = values[:: math.ceil(len(values) / _MOST_CHOICES)]
            codes = [one if one in kept else None for one in codes]
        return self._draft.choice([path], codes)

    def _tensor(self, path: str, column: Column) -> list[str | Made]:
        draft, shape = self._draft, self._draft.shapes[path]
        dtype = self._dtype(path, [one and f"torch.{one.dtype}" for one in column])
        on_gpu = any(one and not one.on_host for other in self._tensors.values() for one in other)
        moved = ".cpu()" * (on_gpu and all(one.on_host for one in column if one))
        if kept := self._recorded(path):
            return [recorded_tensor(kept, dtype), moved]
        if mask := mask_tensor(draft, path, column, shape, dtype):
            return [mask, moved]
        if next(filter(None, column)).is_float:
            return [
                float_tensor(draft, path, column, shape, dtype.removeprefix("make.dtype")),
                moved,
            ]
        if cuts := self._segments.tensor(path, draft, self._extents):
            return [cuts + f".to({dtype})" * (dtype != "torch.int64"), moved]
        sizes = [
            size
            for size in self._extents.candidates(products=True)
            if (path, draft.axes_naming(size)) not in self._guesses.wrong_bounds
        ]
        return [integer_tensor(draft, path, column, shape, dtype, self._extents, sizes), moved]


def _is_number(code: str | None) -> bool:
    return bool(code) and str(code).lstrip("-")[:1].isdigit()
