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
_MOST_WORK: Final = 1.0  # in units of `work_of`, with every size at the top of its range
_LEAST_TOP: Final = 16


def _is_costly(trying: Trying, tops: dict[str, int]) -> bool:
    """Whether the reference is too slow with each size at the top of its range.

    If it raises there, the sizes are raised one at a time, as far as it accepts them.
    """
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
    """Lower the ranges where even small inputs are costly, as for all pairs of rows.

    All ranges are halved until the largest case is cheap. Each is then doubled while it stays so.
    """
    sizes = {name: param.size for name, param in trying.draft.params.items() if param.size}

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


def _param_to_blame(trying: Trying, refused: Params) -> tuple[str, Params]:
    """Go from a call that was seen to a refused case, a param at a time, the largest first.

    Returns the param whose change the op first refuses, and the case at that point.
    """

    def size(name: str) -> int:
        return trying.seen[name] if trying.draft.params[name].is_size else 0

    now, left = dict(trying.seen), sorted(refused, key=size, reverse=True)
    while True:
        allowed = (name for name in left if holds(trying.op.where, now | {name: refused[name]}))
        name = next(allowed, left[0])
        left.remove(name)
        now[name] = refused[name]
        if not left or (holds(trying.op.where, now) and trying.refusal(now)):
            return name, now


def _below_limit(param: Param, refused: int, accepts: Callable[[int], bool]) -> Size | None:
    """If the op has an upper limit on this size, the range up to that limit."""
    assert param.size is not None
    size, most = param.size, max(param.values[-1], 1)
    beyond = most << ((refused - 1) // most).bit_length()
    if refused <= most or accepts(beyond):
        return None
    while 2 * most < refused and accepts(2 * most):
        most *= 2
    above = range(most + size.multiple_of, refused, size.multiple_of)
    taken = bisect.bisect(above, False, key=lambda size: not accepts(size))
    return replace(size, high=most + taken * size.multiple_of)


def _powers_of_two(param: Param, seen: int, accepts: Callable[[int], bool]) -> list[int]:
    """The powers of two that the op accepts, if it accepts no other size, as for a tile."""
    assert param.size is not None
    between = [3 * seen // 4, 3 * seen] if seen >= 4 else [3 * seen]
    if any(value.bit_count() != 1 for value in param.values) or any(map(accepts, between)):
        return []
    powers = (1 << at for at in range(max(param.size.high, seen).bit_length()))
    return sorted({*filter(accepts, powers), *param.values})


def _narrow_size(trying: Trying, param: Param, refused: int, why: str) -> None:
    def accepts(value: int) -> bool:
        return not trying.refusal(trying.seen | {param.name: value})

    if lower := _below_limit(param, refused, accepts):
        param.size = lower
    else:
        param.listed = _powers_of_two(param, trying.seen[param.name], accepts)
        param.size = None if param.listed else narrower(param, refused)
    param.remark = f"{'Narrowed' if param.size or param.listed else 'Pinned'}: {why}"


def _narrow_around(trying: Trying, refused: Params, blamed: str, refusal: str) -> bool:
    """Narrow the params that do not suit the `blamed` choice. Return False if none is left."""
    draft = trying.draft
    sizes = [param for param in draft.params.values() if param.size]
    lists = draft.lists()
    for param in (draft.params[blamed], *draft.params.values()):
        # A listed value that no call had was tried with only one call's other params.
        if param.listed and refused[param.name] not in param.values:
            param.listed.remove(refused[param.name])
            return True

    def avoids_refusal(param: Param) -> bool:
        values = map(trying.value_of, param.values)
        others = [trying.seen[param.name]] if param.size else values
        return any(not trying.refusal(refused | {param.name: value}) for value in others)

    moved = [param for param in sizes if refused[param.name] != trying.seen[param.name]]
    culprits = list(itertools.islice(filter(avoids_refusal, moved), 1))
    fewest_first = (
        filter(avoids_refusal, lists),
        (param for param in lists if param.is_number),
        lists,
    )
    if not culprits and any(draft.tie(list(some), refusal) for some in fewest_first):
        return True
    for param in culprits or moved or sizes:
        _narrow_size(
            trying, param, refused[param.name], f"with {blamed}={refused[blamed]!r}, {refusal}"
        )
    return bool(sizes)


def _smallest_cases(trying: Trying, small: Params) -> list[Params]:
    """The lower end of each range, and those of each pair: rules are most often broken there."""
    lows = [(name, param.size.low) for name, param in trying.draft.params.items() if param.size]
    cases = (small | dict(pair) for pair in itertools.combinations_with_replacement(lows, 2))
    return [case for case in cases if holds(trying.op.where, case)]


def _add_dtype(trying: Trying) -> bool:
    """Add a dtype in which the op refuses other sizes, as where rows must fill 16 bytes.

    Return False if there is no such dtype.
    """
    for dtype in (dtype for dtype in trying.op.dtypes if dtype not in trying.refusing):
        refusals = (trying.refusal_in(dtype, params) for params in trying.accepted[:_DTYPE_PROBES])
        if not trying.refusal_in(dtype, trying.seen) and any(refusals):
            trying.refusing.append(dtype)
            return True
    return False


def _pin_to_calls(trying: Trying, refusal: str) -> None:
    for param in (param for param in trying.draft.params.values() if param.size or param.listed):
        param.size, param.listed, param.remark = None, [], f"Pinned: {refusal}"
    trying.draft.tie(trying.draft.lists(), refusal)
    trying.accepted = []
    trying.declare()


def narrow_params(trying: Trying) -> None:
    draft, refusal = trying.draft, ""
    for _ in range(_MOST_NARROWINGS):
        trying.declare()
        _lower_tops(trying)
        trying.declare()
        cases = [
            dict(case.params)
            for case in itertools.islice(Schedule(trying.op, trying.dtype, 0), _PROBES)
        ]
        cases += _smallest_cases(trying, cases[0])
        trying.accepted = list(itertools.takewhile(lambda case: not trying.refusal(case), cases))
        if len(trying.accepted) == len(cases):
            if _add_dtype(trying):
                continue
            return
        name, refused = _param_to_blame(trying, cases[len(trying.accepted)])
        refusal = textwrap.shorten(trying.refusal(refused) or "", _QUOTED, placeholder=" ...")
        if condition := relation(trying, refused, name):
            weaker = condition.replace(" < ", " <= ")
            draft.conditions = [
                *(earlier for earlier in draft.conditions if earlier != weaker),
                condition,
            ]
            draft.remark("where=", f"Narrowed: unless {condition}, {refusal}")
        elif draft.params[name].size:
            _narrow_size(
                trying, draft.params[name], refused[name], f"at {refused[name]}, {refusal}"
            )
        elif not _narrow_around(trying, refused, name, refusal):
            return
    _pin_to_calls(trying, refusal)


def _elements(trying: Trying, params: Params) -> int:
    inputs = build_workload(trying.op, params, trying.dtype, "meta")
    return max((tensor.numel() for tensor in tensors(inputs).values()), default=0)


def add_long_cases(trying: Trying) -> None:
    """If a size's range had to end below the largest seen, add one case just beyond that."""
    draft, small = trying.draft, (trying.accepted or [trying.seen])[0]
    short = [
        param
        for param in draft.params.values()
        if param.size and param.size.high <= param.values[-1]
    ]
    for param in sorted(short, key=lambda param: param.values[-1], reverse=True)[:_LONG_CASES]:
        assert param.size is not None
        case = small | {param.name: param.values[-1] + param.size.multiple_of}
        if (
            holds(trying.op.where, case)
            and _elements(trying, case) <= 4 * MOST_ELEMENTS
            and not trying.costs_more(case, 4 * _MOST_WORK)
            and not trying.refusal(case)
        ):
            trying.add_case(case)
