"""Cut a workload into slices: each of its sizes at the workload's value, with the others small.

This is arithmetic on params alone. `workload_plan` says which of the slices fit.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final

from kernelgauge.model.op import Op
from kernelgauge.model.options import Size, holds
from kernelgauge.runner.trial.triage import required_rejection

Key = tuple[str, int | None]  # a param, and a position if its value is a shape
Sizes = tuple[int, ...]  # one value for each of a slicer's `axes`
Focus = tuple[int, ...]  # the axes that a slice keeps at the workload's values

# What is small for a size of at least that value. Sizes that a kernel tiles are long ones, and 16
# keeps them aligned as most workloads have them. Short ones count heads or groups, and multiply.
_ALIGNED: Final = 16
_SMALL: Final = ((256, _ALIGNED), (16, 4), (0, 2))


@dataclass(frozen=True)
class Axis:
    """A whole number of the workload that a slice may lower."""

    key: Key
    value: int
    lower_values: tuple[int, ...]  # rising
    searched: int  # the search goes up to this value
    is_choice: bool  # it may be no size at all, so it is lowered only if the cap demands

    @property
    def name(self) -> str:
        param, position = self.key
        return param if position is None else f"{param}[{position}]"

    @property
    def least_useful(self) -> int:
        return min(self.value, self.searched + 1)

    @property
    def small(self) -> int:
        return next(small for least, small in _SMALL if self.value >= least)


def _axis(key: Key, value: int, spec: Size) -> Axis:
    step = spec.multiple_of
    marks = [mark for bit in range(value.bit_length()) for mark in (1 << bit, value >> bit)]
    values = {max(mark + -mark % step, spec.low) for mark in marks}
    return Axis(key, value, tuple(sorted(n for n in values if n < value)), spec.high, False)


def _axes(name: str, value: Any, spec: Any) -> Iterator[Axis]:
    choices = spec if isinstance(spec, tuple) else ()
    if type(value) is int and isinstance(spec, Size):
        yield _axis((name, None), value, spec)
    elif type(value) is int:
        numbers = sorted(n for n in choices if type(n) is int and n > 0)
        if value in numbers:
            yield Axis((name, None), value, tuple(n for n in numbers if n < value), value, True)
        else:
            ends = numbers or [1]
            yield _axis((name, None), value, Size(ends[0], ends[-1], 1))
    elif type(value) in (tuple, list) and all(type(n) is int for n in value):
        if not any(type(choice) is type(value) and choice == value for choice in choices):
            yield from (_axis((name, at), n, Size(1, 1, 1)) for at, n in enumerate(value))


class Slicer:
    def __init__(self, op: Op, params: Mapping[str, Any]) -> None:
        self._op, self._params = op, params
        found = (
            axis for name, spec in op.params.items() for axis in _axes(name, params[name], spec)
        )
        self.axes = [axis for axis in found if axis.lower_values and axis.value > 0]
        self.whole: Sizes = tuple(axis.value for axis in self.axes)

    def params(self, sizes: Sizes) -> dict[str, Any]:
        params = dict(self._params)
        for axis, size in zip(self.axes, sizes, strict=True):
            name, position = axis.key
            if position is None:
                params[name] = size
            else:
                shape = list(params[name])
                shape[position] = size
                params[name] = type(params[name])(shape)
        return params

    def allows(self, sizes: Sizes) -> bool:
        """Whether the slice is legal, and only the rules that excuse its workload excuse it."""
        op, whole, params = self._op, self._params, self.params(sizes)
        if holds(op.where, whole) and not holds(op.where, params):
            return False
        if required_rejection(op, params) and not required_rejection(op, whole):
            return False
        return all(holds(rule.when, whole) for rule in op.known if holds(rule.when, params))

    def focuses(self) -> list[Focus]:
        """One for each size beyond its range, and one for all within, which are cheap together."""
        sizes = [at for at, axis in enumerate(self.axes) if not axis.is_choice]
        beyond = [at for at in sizes if self.axes[at].value > self.axes[at].searched]
        within = [at for at in sizes if at not in beyond and self.whole[at] > self.axes[at].small]
        focuses: list[Focus] = [tuple(within)] if within or not beyond else []
        return focuses + [(at,) for at in beyond]

    def around(self, focus: Focus, growth: int = 1) -> list[Sizes]:
        """Slices with the focus at the workload's values, and the others small, then at 4 and 2."""
        others = self._others(focus, with_choices=False)
        slices = [self.lowered(self.whole, {at: self.axes[at].small * growth for at in others})]
        for most in (4, 2):
            slices.append(self.lowered(slices[-1], dict.fromkeys(others, most * growth)))
        return list(dict.fromkeys(slices))

    def aligned(self, sizes: Sizes) -> Sizes:
        """With each size that a kernel may tile raised to 16, as its fast path may ask."""
        targets = {}
        for at, axis in enumerate(self.axes):
            targets[at] = max(sizes[at], _ALIGNED if axis.value >= 4 * _ALIGNED else 0)
        return self.lowered(self.whole, targets)

    def thinnest(self, focus: Focus, growth: int = 1) -> list[Sizes]:
        """With the other sizes at their least, and then with the other choices so too."""
        slices = [self.around(focus, growth)[-1]]
        for with_choices in (False, True):
            others = self._others(focus, with_choices=with_choices)
            slices.append(self.lowered(slices[-1], dict.fromkeys(others, growth)))
        return slices[1:]

    def cuts(self, focus: Focus, growth: int = 1) -> Iterator[Sizes]:
        """With the focus halved again and again, for when the thinnest slice is too large."""
        sizes, others = self.around(focus, growth)[-1], self._others(focus, with_choices=True)
        before = None
        while sizes != before:
            before = sizes
            sizes = self.lowered(sizes, {at: sizes[at] // 2 for at in focus})
            sizes = self.lowered(sizes, dict.fromkeys(others, 2 * growth))
            yield sizes

    def _others(self, focus: Focus, *, with_choices: bool) -> list[int]:
        axes = enumerate(self.axes)
        return [at for at, axis in axes if at not in focus and (with_choices or not axis.is_choice)]

    def lowered(self, sizes: Sizes, targets: Mapping[int, int]) -> Sizes:
        """With those axes as near to their targets as the declaration allows, and not below."""
        before = None
        while sizes != before:
            before = sizes
            for at, target in targets.items():
                tried = (with_size(sizes, at, n) for n in self._between(at, target, sizes[at]))
                sizes = next(filter(self.allows, tried), sizes)
            if sizes == before:
                sizes = self._halved_together(sizes, targets)
        return sizes

    def _between(self, at: int, least: int, above: int) -> list[int]:
        return [n for n in self.axes[at].lower_values if least <= n < above]

    def _halved_together(self, sizes: Sizes, targets: Mapping[int, int]) -> Sizes:
        """Sizes that `where` ties to each other cannot be lowered one at a time."""
        halved = sizes
        for at, target in targets.items():
            lower = self._between(at, max(target, sizes[at] // 2), sizes[at])
            halved = with_size(halved, at, lower[0]) if lower else halved
        return halved if self.allows(halved) else sizes


def with_size(sizes: Sizes, at: int, size: int) -> Sizes:
    return (*sizes[:at], size, *sizes[at + 1 :])
