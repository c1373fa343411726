"""Infer from the recorded calls a draft that covers them, and sizes around them."""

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
    related: tuple[Axis, ...] = ()  # axes whose size may follow from others by arithmetic
    # Each is the path of some indices, and the axes of a size that proved not to be their bound.
    wrong_bounds: tuple[tuple[str, tuple[Axis, ...]], ...] = ()
    no_empty: bool = False  # The op refuses an empty segment.
    call: int | None = None  # the call to start from
    recorded: tuple[str, ...] = ()  # the paths of integer tensors that stay as in that call
    tied: tuple[str, ...] = ()  # the params that must then stay as in that call too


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
        if all(kind is None or chosen.get(name) in (None, kind) for name, kind in form):
            chosen |= {name: kind for name, kind in form if kind is not None}
            accepted.add(form)
    return [call for call, form in zip(calls, forms, strict=True) if form in accepted]


def _items(path: str, column: Column) -> Iterator[tuple[str, str, Column]]:
    """For each item of a list, dict or dataclass: the code before it, its path and its column."""
    for at, (key, _) in enumerate(next(filter(None, column)).items):
        yield (
            key,
            f"{path}[{key.strip('=: ') or at}]",
            [group and group.items[at][1] for group in column],
        )


def _tensors(path: str, column: Column) -> Iterator[tuple[str, Column]]:
    first = next(filter(None, column), None)
    if isinstance(first, SeenTensor):
        yield path, column
    elif isinstance(first, SeenGroup):
        for _, inner, items in _items(path, column):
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
        self._tensors = dict(pair for item in self._columns.items() for pair in _tensors(*item))
        self._segments = Segments(
            {
                path: column
                for path, column in self._tensors.items()
                if path not in guesses.recorded
            },
            guesses.no_empty,
        )
        self._integers = {
            name: tuple(getattr(value, "integer", 0) for value in column)
            for name, column in self._columns.items()
        }
        dimensions = {
            path: list(self._dimensions_of(path, column, is_first=not at))
            for at, (path, column) in enumerate(self._tensors.items())
        }
        everywhere = [dimension for dims in dimensions.values() for dimension in dims]
        self._extents = Extents(draft, everywhere, self._integers)
        draft.shapes = {
            path: [self._extents.of[dimension] for dimension in dims]
            for path, dims in dimensions.items()
        }

    def _dimensions_of(self, path: str, column: Column, is_first: bool) -> Iterator[Dimension]:
        rank, offsets = len(next(filter(None, column)).shape), self._segments.are_offsets(path)
        usual = _DIMENSIONS.get(rank) or [f"dim{at}" for at in range(rank)]
        cuts = path in self._segments
        wrappers_names = () if cuts else self._words.get(path, ())
        for at, word in enumerate(("segments",) if cuts else usual):
            seen = tuple(tensor and tensor.shape[at] for tensor in column)
            is_distinctive = len(set(seen)) > 1 or (seen[0] or 0) >= _LEAST_SIZE
            given = [
                name
                for name, values in self._integers.items()
                if is_distinctive and values == seen and not self._segments.with_longest(name, seen)
            ]
            if len(wrappers_names) == rank and wrappers_names[at]:
                given.append(wrappers_names[at])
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
            c
            for c in tensors.values()
            if all(tensor and tensor.dtype in _CASE_DTYPES for tensor in c)
        ]
        # The case's dtype is that of the first tensor whose dtype varies, or is narrow.
        leading.sort(
            key=lambda c: (len({tensor.dtype for tensor in c}) == 1, c[0].dtype == "float32")
        )
        draft.dtypes = [tensor.dtype for tensor in leading[0]] if leading else []
        changed = (
            path
            for path, column in tensors.items()
            if any(tensor and tensor.changed for tensor in column)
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
            path: [len(tensor.integers) if tensor else 0 for tensor in column]
            for path, column in self._tensors.items()
            if any(tensor and tensor.integers for tensor in column)
        }
        return Integers(
            tuple(path for path in listed if path in self._segments),
            tuple(path for path in listed if path not in self._segments),
            tuple(map(sum, zip(*listed.values(), strict=True))),
        )

    def _recorded(self, path: str) -> SeenTensor | None:
        """The recorded tensor, if the draft must list its values."""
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
            draft.remark(
                path.partition("[")[0],
                "Pinned to one call: the op raises on random integers. "
                "To check more cases, generate valid ones here.",
            )
        draft.workloads = [guesses.call]

    def _code(self, path: str, column: Column, present: Column | None = None) -> list[str | Made]:
        """`present` is the column of the group that it is an item of."""
        first = next(filter(None, column), None)
        absent = [
            seen is None and bool(at)
            for seen, at in zip(column, present or [1] * len(column), strict=True)
        ]
        if isinstance(first, SeenTensor):
            parts = self._tensor(path, column)
        elif isinstance(first, SeenGroup):
            parts = self._group(path, column, first)
        else:
            values = [
                SeenValue("None") if gone else seen
                for seen, gone in zip(column, absent, strict=True)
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
        joined: list[str | Made] = []
        for key, parts in items:
            joined += [f", {key}" if joined else key, *parts]
        return [first.opening, *joined, first.closing]

    def _import(self, module: str) -> None:
        if module not in ("", "torch"):
            self._draft.imports.append(f"import {module}")

    def _dtype(self, path: str, codes: Sequence[str | None]) -> str:
        pairs = [
            (code, f"torch.{own}") for code, own in zip(codes, self._draft.dtypes, strict=False)
        ]
        if pairs and all(code in (None, own) for code, own in pairs):
            return "make.dtype"
        name = path if path.endswith("dtype") else f"{path}_dtype"
        if len({own for code, own in pairs if code == own}) < 2:
            return self._draft.choice([name], codes)
        # It is the case's dtype in some calls and another in the rest, as for a quantised cache.
        others = ["None" if code == own else code for code, own in pairs]
        return f"{self._draft.choice([name], others)} or make.dtype"

    def _value(self, path: str, column: Sequence[SeenValue | None]) -> str:
        draft, argument, seen = self._draft, path.partition("[")[0], list(filter(None, column))
        for value in seen:
            self._import(value.module)
        if unknown := next((value.unknown for value in seen if value.unknown), None):
            draft.remark(argument, f"EDIT: make a {unknown} here.")
            draft.edits.append(f"{path} is a {unknown}, which the builder must make")
            return "None"
        codes, integers = (
            [value.code if value else None for value in column],
            [value.integer for value in seen],
        )
        if seen and all(value.module == "torch" for value in seen):
            return self._dtype(path, codes)
        if (
            seen
            and None not in integers
            and (len(set(integers)) > 1 or (integers[0] or 0) >= _LEAST_SIZE)
        ):
            numbers = tuple(value.integer if value else None for value in column)
            if longest := self._segments.longest(path, numbers, draft, self._extents):
                return longest
            if extent := self._extents.of_integer(numbers):
                draft.scalars.append(extent)
                return str(extent)
        if len(values := list(dict.fromkeys(codes))) > _MOST_CHOICES and all(
            _is_number(code) for code in values
        ):
            kept = values[:: math.ceil(len(values) / _MOST_CHOICES)]
            codes = [code if code in kept else None for code in codes]
        return self._draft.choice([path], codes)

    def _tensor(self, path: str, column: Column) -> list[str | Made]:
        draft, shape = self._draft, self._draft.shapes[path]
        dtype = self._dtype(path, [tensor and f"torch.{tensor.dtype}" for tensor in column])
        on_gpu = any(
            tensor and not tensor.on_host for other in self._tensors.values() for tensor in other
        )
        moved = ".cpu()" if on_gpu and all(seen.on_host for seen in column if seen) else ""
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
            return [cuts if dtype == "torch.int64" else f"{cuts}.to({dtype})", moved]
        sizes = [
            size
            for size in self._extents.candidates(products=True)
            if (path, draft.axes_naming(size)) not in self._guesses.wrong_bounds
        ]
        return [integer_tensor(draft, path, column, shape, dtype, self._extents, sizes), moved]


def _is_number(code: str | None) -> bool:
    return bool(code) and str(code).lstrip("-")[:1].isdigit()
