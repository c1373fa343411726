"""Narrow a draft's params to what the op accepts. Each narrowing is marked in the file.

A size is narrowed only where the kernel or the reference raises. A wrong value or a stray access at
a size that was never seen is what the declaration is for.
"""

import itertools
import textwrap
from dataclasses import replace
from typing import Any, Final

from kernelgauge.generate.build import build_workload
from kernelgauge.generate.copies import tensors
from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.options import Size, holds
from kernelgauge.runner.capture.extents import MOST_ELEMENTS, narrower
from kernelgauge.runner.capture.trying import Params, Trying

_PROBES: Final = 24  # cases in a row that must be accepted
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


def _divisibility(trying: Trying, refused: Params) -> str | None:
    """A condition that all the calls met, and that would cure this case, as heads in groups do."""
    draft = trying.draft
    numbers = {
        name: [int(one.in_call(at)) for at in range(draft.calls)]
        for name, one in draft.params.items()
        if all(str(value).isdigit() and int(value) for value in one.values)
    }
    for whole, part in itertools.permutations(numbers, 2):
        always = all(a % b == 0 for a, b in zip(numbers[whole], numbers[part], strict=True))
        if always and (rest := -refused[whole] % refused[part]):
            # A change to either must cure it, since round sizes divide each other by chance.
            if not any(
                map(trying.refusal, (refused | {part: 1}, refused | {whole: refused[whole] + rest}))
            ):
                return f"{whole} % {part} == 0"
    return None


def _blamed(trying: Trying, params: Params) -> tuple[str, str]:
    """Go from a call that was seen to a refused case, a param at a time, the largest first."""

    def size(name: str) -> int:
        return trying.seen[name] if trying.draft.params[name].is_size else 0

    now = dict(trying.seen)
    for name in sorted(params, key=size, reverse=True):
        now[name] = params[name]
        if holds(trying.op.where, now) and (why := trying.refusal(now)):
            break
    return name, why or ""


def narrow_params(trying: Trying) -> None:
    draft = trying.draft
    for _ in range(_MOST_NARROWINGS):
        trying.declare()
        _lower_tops(trying)
        trying.declare()
        cases = [
            one.params for one in itertools.islice(Schedule(trying.op, trying.dtype, 0), _PROBES)
        ]
        trying.accepted = list(
            map(dict, itertools.takewhile(lambda one: not trying.refusal(dict(one)), cases))
        )
        if len(trying.accepted) == len(cases):
            return
        refused = dict(cases[len(trying.accepted)])
        name, why = _blamed(trying, refused)
        param, said = draft.params[name], textwrap.shorten(why, _QUOTED, placeholder=" ...")
        listed = [one.name for one in draft.params.values() if one.size is None and one.values[1:]]
        if condition := _divisibility(trying, refused):
            draft.conditions.append(condition)
            draft.remark("where=", f"Narrowed: unless {condition}, {said}")
        elif param.size:
            param.size = narrower(param, refused[name])
            param.remark = f"{'Narrowed' if param.size else 'Pinned'}: at {refused[name]}, {said}"
        elif len(listed) > 1 and draft.tied != listed:
            draft.tied = listed
            draft.remarks["where="] = [f"Pinned to the combinations seen: with others, {said}"]
        else:  # a choice that the other sizes do not suit
            sizes = [
                one
                for one in draft.params.values()
                if one.size and refused[one.name] != trying.seen[one.name]
            ]
            cures = (
                one
                for one in sizes
                if not trying.refusal(refused | {one.name: trying.seen[one.name]})
            )
            for one in list(itertools.islice(cures, 1)) or sizes:
                one.size = narrower(one, refused[one.name])
                one.remark = f"Narrowed: with {name}={refused[name]!r}, {said}"
            if not sizes:
                return


def _code(trying: Trying, name: str, value: Any) -> Any:
    param = trying.draft.params[name]
    return (
        value
        if param.is_size
        else next(one for one in param.values if eval(one, trying.scope) == value)
    )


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
            draft.cases.append({name: _code(trying, name, value) for name, value in case.items()})
