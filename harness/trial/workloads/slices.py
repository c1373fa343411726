"""Cut a workload into slices: each of its sizes at the workload's value, with the others small.

This is arithmetic on params alone. `workload_plan` says which of the slices fit.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final

from kernelgauge.model.op import Op
from kernelgauge.model.options import Size, holds
from kernelgauge.trial.triage import required_rejection

Key = tuple[str, int | None]  # a param, and a position if its value is a shape
Sizes = tuple[int, ...]  # one value for each of a slicer's `axes`
Focus = tuple[int, ...]  # the axes that a slice keeps at the workload's values

# What is small for a size of at least that value. Sizes that a kernel tiles are long ones, and 16
# keeps them aligned as most workloads have them. Short ones count heads or groups, and multiply.
_ALIGNED: Final = 16
_SMALL: Final = ((256, _ALIGNED), (16, 4), (0, 2))
_EXAMPLES: Final = 32  # that are drawn from a strategy, to learn its range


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


def _like(value: int, examples: Iterable[Any]) -> Size:
    """The range that the declared values of a param span, with the factor that all share."""
    numbers = [n for n in examples if type(n) is int and n > 0] or [1]
    return Size(min(numbers), max(numbers), math.gcd(value, *numbers))


def _axes(name: str, value: Any, spec: Any) -> Iterator[Axis]:
    is_shape = type(value) in (tuple, list) and all(type(n) is int for n in value)
    if isinstance(spec, Size) and type(value) is int:
        yield _axis((name, None), value, spec)
    if isinstance(spec, Size) or not (is_shape or type(value) is int):
        return
    examples = spec if isinstance(spec, tuple) else _examples_of(spec)
    alike = [example for example in examples if type(example) is type(value)]
    if isinstance(spec, tuple) and value in alike:
        if not is_shape and (lower := sorted(n for n in alike if 0 < n < value)):
            yield Axis((name, None), value, tuple(lower), value, True)
    elif is_shape:
        shapes = [shape for shape in alike if len(shape) == len(value)]
        for at, size in enumerate(value):
            yield _axis((name, at), size, _like(size, (shape[at] for shape in shapes)))
    else:
        yield _axis((name, None), value, _like(value, alike))


def _examples_of(strategy: Any) -> list[Any]:
    from kernelgauge.model.strategies import draw  # most ops do without importing Hypothesis

    return draw(strategy, _EXAMPLES, 0)


class Slicer:
    def __init__(self, op: Op, params: Mapping[str, Any]) -> None:
        self._op, self._params = op, params
        found = (
            axis for name, spec in op.params.items() for axis in _axes(name, params[name], spec)
        )
        self.axes = [axis for axis in found if axis.value > 0]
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
        """Each size beyond its range gets a focus. Those within theirs are cheap, and share one."""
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
        """Raise each size that a kernel may tile to 16, which its fast path may require."""
        targets = {}
        for at, axis in enumerate(self.axes):
            targets[at] = max(sizes[at], _ALIGNED if axis.value >= 4 * _ALIGNED else 0)
        return self.lowered(self.whole, targets)

    def thinnest(self, focus: Focus, growth: int = 1) -> list[Sizes]:
        """A slice with the other sizes at their least, and one that lowers the choices too."""
        slices = [self.around(focus, growth)[-1]]
        for with_choices in (False, True):
            others = self._others(focus, with_choices=with_choices)
            slices.append(self.lowered(slices[-1], dict.fromkeys(others, growth)))
        return slices[1:]

    def cuts(self, focus: Focus, growth: int = 1) -> Iterator[Sizes]:
        """Halve the focus again and again. This is for when the thinnest slice is too large."""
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
        """Lower those axes as near to their targets as the declaration allows, and not below."""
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
