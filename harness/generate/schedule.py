"""The cases of a search, in order.

Left to chance, a hundred draws miss some pairing of a tensor with a kind of value or a layout. So
each case takes the next size theme, choice, kind of value and layout, each from a shuffled cycle.
"""

import itertools
import random
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Final, TypeVar

import torch

from kernelgauge.generate import sizes
from kernelgauge.generate.layouts import LAYOUTS
from kernelgauge.generate.params import draw_params
from kernelgauge.generate.values import FAN_IN_SCALED, UPSTREAM_VALUES, VALUES
from kernelgauge.model.case import PLAIN, Case, TensorSpec
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.op import Op, dtype_name
from kernelgauge.model.options import Size, holds

T = TypeVar("T")
Params = dict[str, Any]

# Tensor specs in a case. A prime, so that repeating groups of tensors get different specs.
SPECS: Final = 7
_UPSTREAM_SPECS: Final = 3
# A reference with this many matrix products is deep. Unit normal weights make it chaotic, so every
# few cases have weights that are scaled by their fan-in.
DEEP_PRODUCTS: Final = 8
_SCALED_EVERY: Final = 4
_AIMED: Final = 6  # cases drawn to meet each `when`, however rarely it holds
_MOST_TRIES: Final = 20  # to find other params with which `where` allows a value
_MOST_CHOICES: Final = 100  # a longer list is a range, of which only the ends are sure to run
_MOST_COMPLETING: Final = 200

_SIZE_CYCLE: Final = (
    *["drawn"] * 3,
    *["edge"] * 3,
    *["block", "block", "distinct", "ragged", "least", "small", "one long"],
)
_VALUE_CYCLE: Final = (*VALUES, "normal", "large", "far from zero", "tiny")
_LAYOUT_CYCLE: Final = (*LAYOUTS, "contiguous")


def _shuffled_cycle(items: Sequence[T], rng: random.Random) -> Iterator[T]:
    """Yield every item once a round, reshuffled each round so that two cycles do not correlate."""
    while True:
        yield from rng.sample(items, len(items))


class Schedule:
    """An endless iterator of cases. `learn` lets it aim at the block sizes that launches used."""

    def __init__(self, op: Op, dtype: torch.dtype, seed: int) -> None:
        self._op, self._dtype = op, dtype
        self._rng = rng = random.Random(zlib.crc32(f"{seed} {dtype_name(dtype)}".encode()))
        self._sizes = {name: spec for name, spec in op.params.items() if isinstance(spec, Size)}
        self._size_cycle = _shuffled_cycle(_SIZE_CYCLE, rng)
        self._value_cycle = _shuffled_cycle(_VALUE_CYCLE, rng)
        self._layout_cycle = _shuffled_cycle(_LAYOUT_CYCLE, rng)
        self._upstream_cycle = _shuffled_cycle(_LAYOUT_CYCLE, rng)
        self._least_cycle = _shuffled_cycle(list(self._sizes), rng)
        self._edge_cycles = {
            k: _shuffled_cycle(sizes.edges(spec), rng) for k, spec in self._sizes.items()
        }
        self._choice_cycles = {
            name: _shuffled_cycle(spec, rng)
            for name, spec in op.params.items()
            if isinstance(spec, tuple)
        }
        self._blocks: set[int] = set()
        self._differentiable = 0
        self._deep = False
        self._freezes = itertools.count()
        self._first_config = rng.randrange(1 << 16)

    def learn(self, constants: Iterable[object], differentiable: int, products: int = 0) -> None:
        """Note a case's compile-time constants, inputs that require grad and matrix products."""
        self._deep |= products >= DEEP_PRODUCTS
        self._blocks.update(n for n in constants if type(n) is int and n >= 4)
        self._differentiable = max(self._differentiable, differentiable)

    def opening_params(self) -> list[Params]:
        """A small case, a ragged one, and the largest. Call this instead of iterating."""
        return self._openers(self._drawn())

    def _openers(self, drawn: Iterator[Params]) -> list[Params]:
        return [self._shaped(theme, next(drawn)) for theme in ("small", "ragged", "most")]

    def __iter__(self) -> Iterator[Case]:
        drawn = self._drawn()
        for index, params in enumerate(self._openers(drawn)):
            case = Case(params, self._dtype, self._rng.getrandbits(32), first_call=index == 1)
            # No later case is sure to be large, so a deep reference gets scaled weights here.
            # `learn` may find it deep during the first yield, and the case then comes again.
            if not self._deep:
                yield case
            if self._deep:
                yield replace(case, specs=(TensorSpec(FAN_IN_SCALED),))
        conditions = [rule.when for rule in self._op.rejects]
        conditions += [rule.when for rule in self._op.known if rule.when]
        aimed = (
            itertools.islice(draw_params(self._op, self._rng, when), _AIMED) for when in conditions
        )
        for index, params in enumerate(itertools.chain.from_iterable(aimed)):
            yield self._case(index, params, self._any_specs())
        for index, params in enumerate(drawn):
            chosen = params | {name: next(cycle) for name, cycle in self._choice_cycles.items()}
            params = chosen if holds(self._op.where, chosen) else params
            params = self._shaped(next(self._size_cycle), params)
            yield self._case(index, params, self._any_specs())

    def completing(self, done: Sequence[Case], judged: Sequence[Case]) -> Iterator[Case]:
        """Yield cases for what the search has left out so far.

        That is edge sizes, choices, and pairings of a tensor with a kind of value. `judged` are
        those of the cases `done` that had values to compare, and only they count as a pairing.
        """
        wanted: dict[str, list[Any]] = {}
        for name, spec in self._op.params.items():
            if isinstance(spec, Size):
                seen = {case.params[name] for case in judged}
                seen |= {case.params[name] for case in done} & {0}
                wanted[name] = [n for n in sizes.edges(spec) if n not in seen]
            elif isinstance(spec, tuple):
                ids = {id(case.params[name]) for case in judged}
                owed = spec if len(spec) <= _MOST_CHOICES else (spec[0], spec[-1])
                wanted[name] = [choice for choice in owed if id(choice) not in ids]
        paired = {
            (at, case.specs[at % len(case.specs)].values) for case in judged for at in range(SPECS)
        }
        unpaired = [kind for kind in VALUES if any((at, kind) not in paired for at in range(SPECS))]
        drawn, index = self._drawn(), len(done)
        while unpaired or any(wanted.values()):
            params = self._with_some_of(wanted, drawn)
            case = self._case(index, params, self._any_specs())
            if unpaired and all(params[name] for name in self._sizes):
                kind = unpaired.pop()
                specs = [
                    replace(spec, values=PLAIN.values if (at, kind) in paired else kind)
                    for at, spec in enumerate(case.specs)
                ]
                case = replace(case, specs=tuple(specs))
            elif unpaired and not any(wanted.values()) and index > len(done) + _MOST_COMPLETING:
                return  # `where` allows no case without an empty size
            yield case
            index += 1

    def _with_some_of(self, wanted: Mapping[str, list[Any]], drawn: Iterator[Params]) -> Params:
        """Params that take as many values from `wanted` as they can, and have small sizes besides.

        A value is dropped if `where` allows it in no case that is tried.
        """
        params = self._shaped("small", next(drawn))
        taken: Params = {}
        for name, values in wanted.items():
            if not values or (taken and name in self._sizes and values[-1] == 0):
                continue  # an empty tensor would waste the other values
            bases = itertools.chain([params], () if taken else itertools.islice(drawn, _MOST_TRIES))
            tried = (base | taken | {name: values[-1]} for base in bases)
            found = next((each for each in tried if holds(self._op.where, each)), None)
            if found is not None or not taken:
                value = values.pop()
            if found is not None:
                params, taken[name] = found, value
                if name in self._sizes and value == 0:
                    break
        return params

    def _drawn(self) -> Iterator[Params]:
        yield from draw_params(self._op, self._rng)
        raise DeclarationError(
            "`where` rejects every case that was drawn; narrow `params`, "
            "or derive one param from another in the builder"
        )

    def _any_specs(self) -> list[TensorSpec]:
        choose = self._rng.choice
        return [TensorSpec(choose(list(VALUES)), choose(LAYOUTS)) for _ in range(SPECS)]

    def _shaped(self, theme: str, params: Params) -> Params:
        """`params` with sizes that follow `theme`, if `where` allows any."""
        if not self._sizes:
            return params
        for _ in range(_MOST_TRIES):
            shaped = params | self._sizes_for(theme, params)
            if holds(self._op.where, shaped):
                return shaped
        return params

    def _sizes_for(self, theme: str, params: Mapping[str, Any]) -> dict[str, int]:
        rng, specs = self._rng, self._sizes

        def between(spec: Size, low: float, high: float) -> int:
            """A size in range, as near to [low, high] as may be, and not empty."""
            n = rng.randint(int(low), max(int(low), int(high)))
            n = max(n - n % spec.multiple_of, spec.multiple_of)
            return min(max(n, spec.low), spec.high)

        def small(spec: Size) -> int:
            return between(spec, max(spec.low, 2), max(spec.low, 2) + 7 * spec.multiple_of)

        if theme == "most":
            return {name: spec.high for name, spec in specs.items()}
        if theme == "small":
            return {name: small(spec) for name, spec in specs.items()}
        if theme == "ragged":  # several blocks and a tail, in every dimension at once
            return {k: between(spec, spec.high * 0.55, spec.high - 1) for k, spec in specs.items()}
        if theme == "distinct":
            return {k: between(spec, spec.low, spec.high * 0.6) for k, spec in specs.items()}
        # Sizes of zero are replaced, since an empty tensor wastes the case's values and layouts.
        # The "least" theme covers them.
        filled = {name: params[name] or small(spec) for name, spec in specs.items()}
        if theme == "edge":
            return {name: next(cycle) or filled[name] for name, cycle in self._edge_cycles.items()}
        if theme == "least":
            name = next(self._least_cycle)
            return filled | {name: specs[name].low}
        if theme == "one long":
            name = rng.choice(list(specs))
            long = between(specs[name], specs[name].high * 0.75, specs[name].high)
            return {k: long if k == name else small(spec) for k, spec in specs.items()}
        if theme == "block":
            marks = [block * times for block in sorted(self._blocks) for times in (1, 2, 3)]
            near = {name: sizes.around(spec, marks) for name, spec in specs.items()}
            return filled | {name: rng.choice(found) for name, found in near.items() if found}
        return filled if rng.random() < 0.8 else {}

    def vary(self, index: int, params: Mapping[str, Any]) -> Case:
        """A case with exactly these params, and the next values and layouts in the cycles."""
        return self._case(index, dict(params), [PLAIN] * SPECS)

    def _case(self, index: int, params: Params, drawn: Sequence[TensorSpec]) -> Case:
        rng = self._rng
        scaled = self._deep and index % _SCALED_EVERY == 0
        values = FAN_IN_SCALED if scaled else next(self._value_cycle)
        layout = next(self._layout_cycle)
        upstream_layout = next(self._upstream_cycle)
        upstream_layout = PLAIN.layout if self._op.contiguous_upstream else upstream_layout

        def mix(focus: str, own: str, plain: str) -> str:
            # Most faults need one unusual tensor among plain ones, but some need all to be alike.
            return rng.choices([focus, plain, own], [6, 3, 1])[0]

        specs = [
            TensorSpec(
                mix(values, spec.values, PLAIN.values), mix(layout, spec.layout, PLAIN.layout)
            )
            for spec in drawn
        ]
        if scaled:
            specs = [replace(spec, values=FAN_IN_SCALED) for spec in specs]
        upstream = [
            TensorSpec(
                rng.choice(UPSTREAM_VALUES), mix(upstream_layout, upstream_layout, PLAIN.layout)
            )
            for _ in range(_UPSTREAM_SPECS)
        ]
        return Case(
            params,
            self._dtype,
            seed=rng.getrandbits(32),
            specs=tuple(specs),
            upstream=tuple(upstream),
            frozen=self._next_frozen() if rng.random() < 0.3 else 0,
            unused=rng.getrandbits(8) if rng.random() < 0.25 else 0,
            config=self._first_config + index,
            first_call=rng.random() < 0.15,
            second_call=index % 7 == 1,
            resync=self._op.steps > 1 and rng.random() < 0.5,
        )

    def _next_frozen(self) -> int:
        """The next bit mask of inputs that do not require grad.

        With up to four inputs, every subset comes in turn. With more, it is one input, all but one,
        or a random subset.
        """
        count, turn = self._differentiable, next(self._freezes)
        everything = (1 << count) - 1
        if count <= 4:
            return turn % everything + 1 if count else 0
        single = 1 << (turn // 3 % count)
        drawn = self._rng.getrandbits(count)
        return [single, everything & ~single, drawn][turn % 3]
