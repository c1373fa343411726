"""Conditions between two params that all the calls met, and that the op turns out to need."""

import itertools
from collections.abc import Iterator
from typing import Final

from kernelgauge.tools.capture.draft import Draft, Extent, Param
from kernelgauge.tools.capture.trying import Params, Trying

_SIGNS: Final = ("<=", "<")  # by the least gap between the sides
# Values on each side of an order. One alone may break or meet another rule, as an odd one can.
_TRIED: Final = 4

Order = tuple[Extent, int, Extent]  # the lesser side, the least gap, the greater side


def _excess(order: Order, params: Params) -> int:
    less, gap, more = order
    return less.at(params) + gap - more.at(params)


def _numbers(draft: Draft) -> list[dict[str, int]]:
    """For each call, the values of the params that are positive integers in all calls."""
    params = [param for param in draft.params.values() if param.is_number]
    return [{param.name: int(param.in_call(at)) for param in params} for at in range(draft.calls)]


def _divisions(trying: Trying, refused: Params) -> Iterator[str]:
    """Conditions that one param divides another, as for heads in groups."""
    calls = _numbers(trying.draft)
    for whole, part in itertools.permutations(calls[0], 2):
        always = all(call[whole] % call[part] == 0 for call in calls)
        if always and (rest := -refused[whole] % refused[part]):
            # The op must accept a change to either, since round sizes divide each other by chance.
            dividing = refused | {part: 1}, refused | {whole: refused[whole] + rest}
            # It must still refuse a larger size that is no multiple, or that just had to be larger.
            beyond = refused | {whole: refused[whole] + rest + 1}
            if not any(map(trying.refusal, dividing)) and trying.refusal(beyond):
                yield f"{whole} % {part} == 0"


def _nearest_first(param: Param, now: int, most: int) -> list[int]:
    if param.size is None:
        values = list(map(int, param.listed or param.values))
    else:
        step = param.size.multiple_of
        values = list(range(param.size.low, max(param.size.high, most) + step + 1, step))
    return sorted(values, key=lambda value: abs(value - now))


def _orders(trying: Trying, refused: Params, blamed: str) -> Iterator[str]:
    """Conditions that one size is below another, as for a part of a row.

    The op must accept some case that meets the condition, and refuse all tried ones that break it.
    """
    draft, calls = trying.draft, _numbers(trying.draft)
    sizes = [*(extent for shape in draft.shapes.values() for extent in shape), *draft.scalars]
    extents = dict.fromkeys(
        [Extent((name,), factor) for factor in (1, 2) for name in calls[0]]  # as for pairs
        + [
            size
            for size in sizes
            if len(size.names) == 1 and size.names[0] in calls[0] and not size.flag
        ]
    )
    orders = [
        (less, gap, more)
        for less, more in itertools.permutations(extents, 2)
        for gap in range(len(_SIGNS))
        if less.names != more.names
        and (more.factor == 1 or more in sizes)
        and blamed in (*less.names, *more.names)
        and _excess((less, gap, more), refused) > 0
        and all(_excess((less, gap, more), call) <= 0 for call in calls)
    ]
    for order in sorted(
        orders, key=lambda candidate: _excess(candidate, refused)
    ):  # the weakest first
        less, gap, more = order
        [other] = {*less.names, *more.names} - {blamed}
        values = _nearest_first(draft.params[other], refused[other], less.at(refused))
        cases = [refused | {other: value} for value in values]
        meeting = [case for case in cases if _excess(order, case) <= 0][:_TRIED]
        breaking = [case for case in cases if _excess(order, case) > 0][:_TRIED]
        # And once at a call that was seen, since the least sizes break other rules as well.
        [name], seen = more.names, trying.seen
        lower = (
            seen | {name: value} for value in _nearest_first(draft.params[name], seen[name], 0)
        )
        breaking += itertools.islice((case for case in lower if _excess(order, case) > 0), 1)
        if not all(map(trying.refusal, meeting)) and all(map(trying.refusal, breaking)):
            yield f"{less} {_SIGNS[gap]} {more}"


def relation(trying: Trying, refused: Params, blamed: str) -> str | None:
    """The code for a condition that this case breaks. Another value of `blamed` is accepted."""
    return next(
        itertools.chain(_divisions(trying, refused), _orders(trying, refused, blamed)), None
    )
