"""Narrow a draft's params to what the op accepts. Each narrowing is marked in the file.

A size is narrowed only where the kernel or the reference raises. A wrong value or a stray
access at a size that was never seen is what the declaration is for.
"""

import bisect
import itertools
import textwrap
from collections.abc import Callable
from dataclasses import replace
from typing import Final

from kernelgauge.generate.build import build_workload
from kernelgauge.generate.copies import tensors
from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.options import Size, holds
from kernelgauge.tools.capture.draft import Param
from kernelgauge.tools.capture.extents import MOST_ELEMENTS, narrower
from kernelgauge.tools.capture.relations import relation
from kernelgauge.tools.capture.trying import Params, Trying

_PROBES: Final = 24  # cases in a row that must be accepted
_DTYPE_PROBES: Final = 8
_MOST_NARROWINGS: Final = 30
_LONG_CASES: Final = 2
_QUOTED: Final = 90  # characters of an error
_MOST_WORK: Final = 1.0  # of a search's units, with every size at the top of its range
_LEAST_TOP: Final = 16


def _is_costly(trying: Trying, tops: dict[str, int]) -> bool:
    """If the reference refuses all tops at once, each size in turn goes as high as it accepts."""
    if (answer := trying.costs_more(trying.seen | tops, _MOST_WORK)) is not None:
        return answer
    params = trying.seen
    for name in sorted(tops, key=tops.__getitem__, reverse=True):
        for value in (tops[name], tops[name] - tops[name] % max(trying.seen[name], 1)):
            if answer := trying.costs_more(params | {name: value}, _MOST_WORK):
                return True
            if answer is not None and value:
                params = params | {name: value}
                break
    return False


def _lower_tops(trying: Trying) -> None:
    """Small inputs can be costly, as for all pairs of rows or a loop over them.

    All ranges are halved until the largest case is cheap, and then each gets back what it can.
    """
    sizes = {name: one.size for name, one in trying.draft.params.items() if one.size}

    def halved(name: str, times: int) -> Size:
        size = sizes[name]
        top = max(size.high >> times, min(size.high, max(_LEAST_TOP, 2 * size.low)))
        return replace(size, high=top - top % size.multiple_of)

    def is_costly(halvings: dict[str, int]) -> bool:
        return _is_costly(trying, {name: halved(name, n).high for name, n in halvings.items()})

    most = max((size.high.bit_length() for size in sizes.values()), default=0)
    needed = next((at for at in range(most) if not is_costly(dict.fromkeys(sizes, at))), 0)
    halvings = dict.fromkeys(sizes, needed)
    for name in sorted(sizes, key=lambda name: sizes[name].high):
        while halvings[name] and not is_costly(halvings | {name: halvings[name] - 1}):
            halvings[name] -= 1
        trying.draft.params[name].size = halved(name, halvings[name])


def _blamed(trying: Trying, refused: Params) -> tuple[str, Params]:
    """Go from a call that was seen to a refused case, a param at a time, the largest first.

    Returns the param whose change the op first refuses, and the case at that point.
    """

    def size(name: str) -> int:
        return trying.seen[name] if trying.draft.params[name].is_size else 0

    now, left = dict(trying.seen), sorted(refused, key=size, reverse=True)
    while True:
        allowed = (one for one in left if holds(trying.op.where, now | {one: refused[one]}))
        name = next(allowed, left[0])
        left.remove(name)
        now[name] = refused[name]
        if not left or (holds(trying.op.where, now) and trying.refusal(now)):
            return name, now


def _below_limit(param: Param, refused: int, takes: Callable[[int], bool]) -> Size | None:
    """Its range up to the most that the op takes, if a round size above this one is refused too."""
    assert param.size is not None
    size, most = param.size, max(param.values[-1], 1)
    beyond = most << ((refused - 1) // most).bit_length()
    if refused <= most or takes(beyond):
        return None
    while 2 * most < refused and takes(2 * most):
        most *= 2
    above = range(most + size.multiple_of, refused, size.multiple_of)
    taken = bisect.bisect(above, False, key=lambda one: not takes(one))
    return replace(size, high=most + taken * size.multiple_of)


def _powers_of_two(param: Param, seen: int, takes: Callable[[int], bool]) -> list[int]:
    """Those that it takes, if it takes nothing between them, as where it is the size of a tile."""
    assert param.size is not None
    between = [3 * seen // 4] * (seen >= 4) + [3 * seen]
    if any(one.bit_count() != 1 for one in param.values) or any(map(takes, between)):
        return []
    powers = (1 << at for at in range(max(param.size.high, seen).bit_length()))
    return sorted({*filter(takes, powers), *param.values})


def _narrow_size(trying: Trying, param: Param, refused: int, why: str) -> None:
    def takes(value: int) -> bool:
        return not trying.refusal(trying.seen | {param.name: value})

    if lower := _below_limit(param, refused, takes):
        param.size = lower
    else:
        param.listed = _powers_of_two(param, trying.seen[param.name], takes)
        param.size = None if param.listed else narrower(param, refused)
    param.remark = f"{'Narrowed' if param.size or param.listed else 'Pinned'}: {why}"


def _narrow_around(trying: Trying, refused: Params, blamed: str, said: str) -> bool:
    """For a choice that the other params do not suit. False if nothing is left to narrow."""
    draft = trying.draft
    sizes = [one for one in draft.params.values() if one.size]
    lists = draft.lists()
    for one in (draft.params[blamed], *draft.params.values()):
        if one.listed and refused[one.name] not in one.values:  # tried at one call, and no other
            one.listed.remove(refused[one.name])
            return True

    def cures(param: Param) -> bool:
        values = map(trying.value_of, param.values)
        others = [trying.seen[param.name]] if param.size else values
        return any(not trying.refusal(refused | {param.name: one}) for one in others)

    moved = [one for one in sizes if refused[one.name] != trying.seen[one.name]]
    culprits = list(itertools.islice(filter(cures, moved), 1))
    fewest_first = filter(cures, lists), (one for one in lists if one.is_number), lists
    if not culprits and any(draft.tie(list(some), said) for some in fewest_first):
        return True
    for one in culprits or moved or sizes:
        _narrow_size(trying, one, refused[one.name], f"with {blamed}={refused[blamed]!r}, {said}")
    return bool(sizes)


def _least_cases(trying: Trying, small: Params) -> list[Params]:
    """The lower end of each range, and those of each pair: rules are most often broken there."""
    lows = [(name, one.size.low) for name, one in trying.draft.params.items() if one.size]
    cases = (small | dict(pair) for pair in itertools.combinations_with_replacement(lows, 2))
    return [one for one in cases if holds(trying.op.where, one)]


def _add_dtype(trying: Trying) -> bool:
    """One that refuses other sizes, as where rows must fill 16 bytes. False if there is none."""
    for dtype in (one for one in trying.op.dtypes if one not in trying.refusing):
        refusals = (trying.refusal_in(dtype, one) for one in trying.accepted[:_DTYPE_PROBES])
        if not trying.refusal_in(dtype, trying.seen) and any(refusals):
            trying.refusing.append(dtype)
            return True
    return False


def _pin_to_calls(trying: Trying, said: str) -> None:
    for param in (one for one in trying.draft.params.values() if one.size or one.listed):
        param.size, param.listed, param.remark = None, [], f"Pinned: {said}"
    trying.draft.tie(trying.draft.lists(), said)
    trying.accepted = []
    trying.declare()


def narrow_params(trying: Trying) -> None:
    draft, said = trying.draft, ""
    for _ in range(_MOST_NARROWINGS):
        trying.declare()
        _lower_tops(trying)
        trying.declare()
        cases = [
            dict(one.params)
            for one in itertools.islice(Schedule(trying.op, trying.dtype, 0), _PROBES)
        ]
        cases += _least_cases(trying, cases[0])
        trying.accepted = list(itertools.takewhile(lambda one: not trying.refusal(one), cases))
        if len(trying.accepted) == len(cases):
            if _add_dtype(trying):
                continue
            return
        name, refused = _blamed(trying, cases[len(trying.accepted)])
        said = textwrap.shorten(trying.refusal(refused) or "", _QUOTED, placeholder=" ...")
        if condition := relation(trying, refused, name):
            weaker = condition.replace(" < ", " <= ")
            draft.conditions = [*(one for one in draft.conditions if one != weaker), condition]
            draft.remark("where=", f"Narrowed: unless {condition}, {said}")
        elif draft.params[name].size:
            _narrow_size(trying, draft.params[name], refused[name], f"at {refused[name]}, {said}")
        elif not _narrow_around(trying, refused, name, said):
            return
    _pin_to_calls(trying, said)


def _elements(trying: Trying, params: Params) -> int:
    inputs = build_workload(trying.op, params, trying.dtype, "meta")
    return max((one.numel() for one in tensors(inputs).values()), default=0)


def add_long_cases(trying: Trying) -> None:
    """For a size whose range had to end below what was seen: one case a step beyond that."""
    draft, small = trying.draft, (trying.accepted or [trying.seen])[0]
    short = [one for one in draft.params.values() if one.size and one.size.high <= one.values[-1]]
    for param in sorted(short, key=lambda one: one.values[-1], reverse=True)[:_LONG_CASES]:
        assert param.size is not None
        case = small | {param.name: param.values[-1] + param.size.multiple_of}
        if (
            holds(trying.op.where, case)
            and _elements(trying, case) <= 4 * MOST_ELEMENTS
            and not trying.costs_more(case, 4 * _MOST_WORK)
            and not trying.refusal(case)
        ):
            trying.add_case(case)
