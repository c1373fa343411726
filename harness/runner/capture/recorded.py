"""Integers that follow a rule which was not inferred, as a page table and its lengths do.

If an op is right on those of a call, and fails on generated ones at the same sizes, the draft keeps
the call's and says so. Two kinds of silent failure stay findings: one on a few draws, which is an
edge that the calls missed, and one that no tie between tensors explains, as a length's lost tail.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Final, NamedTuple

from kernelgauge.model.case import Case
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.options import holds
from kernelgauge.runner.capture import behaviour
from kernelgauge.runner.capture.draft import Param
from kernelgauge.runner.capture.inference import Guesses, Infer
from kernelgauge.runner.capture.trying import RAISES, Trying, outcome

_DRAWS: Final = 6  # that are judged; half must fail
_REFERENCE_DRAWS: Final = 30  # that the reference must take, or a search would end in an error
# Of a search's units, for the call that every case will be like.
_LITTLE_WORK: Final = 0.1
_MOST_WORK: Final = 4.0
_CALLS_TRIED: Final = 4


class _Failure(NamedTuple):
    clause: str
    is_refusal: bool = True  # or else it is silent


def _judged(trying: Trying, infer: Infer, guesses: Guesses) -> Trying | _Failure:
    """How it fails at the sizes of the guesses' call, if it does so as a rule. Else its draft."""
    probe = trying.other(infer(guesses), guesses.call)
    cases = [Case(probe.seen, probe.dtype, seed) for seed in range(_REFERENCE_DRAWS)]
    if clause := next(filter(None, map(probe.reference_refusal, cases)), None):
        return _Failure(clause)
    if probe.refusal(probe.seen):
        return _Failure(RAISES)
    for step in (behaviour.match_results, behaviour.settle_writes):
        step(probe)
        probe.declare()
    failures: list[Finding] = []
    for done, case in enumerate(cases[:_DRAWS], 1):
        failures += probe.findings(case)[:1]
        if failures and (failures[-1].kind is Kind.EXCEPTION or 2 * len(failures) >= _DRAWS):
            return _Failure(outcome(failures[-1]), failures[-1].kind is Kind.EXCEPTION)
        if 2 * (done - len(failures)) > _DRAWS:
            break
    return probe


def _call_to_keep(trying: Trying) -> int | None:
    """Of those that are cheap, the one with the most integers."""
    counts = trying.draft.integers.counts
    calls = sorted((at for at, count in enumerate(counts) if count), key=lambda at: -counts[at])
    least = min(calls, key=trying.draft.size_of, default=None)
    for case, at in ((trying.case_of(at), at) for at in calls[:_CALLS_TRIED]):
        if trying.costs_more(dict(case.params), _LITTLE_WORK) is False:
            return at
    if least is None or trying.costs_more(dict(trying.case_of(least).params), _MOST_WORK):
        return None
    return least


def _other_values(probe: Trying, param: Param) -> Iterator[object]:
    now = probe.seen[param.name]
    if param.is_size:
        yield from (one for one in (now // 2, 2 * now) if one)
    else:
        yield from (one for one in map(probe.value_of, param.values) if one != now)


def _ties(probe: Trying) -> list[str]:
    """The params that the recorded integers hold to their values in that call."""

    def fails(name: str, value: object) -> bool:
        params = probe.seen | {name: value}
        return holds(probe.op.where, params) and bool(probe.findings(Case(params, probe.dtype)))

    return [
        name
        for name, param in probe.draft.params.items()
        if param.size or param.values[1:]
        if any(fails(name, value) for value in _other_values(probe, param))
    ]


def settle_integers(trying: Trying, infer: Infer) -> Guesses:
    """What the draft should be inferred with, for the op to take its integers."""
    if (call := _call_to_keep(trying)) is None:
        return Guesses()
    judged, (cuts, loose, _) = partial(_judged, trying, infer), trying.draft.integers
    if isinstance(failure := judged(Guesses(call=call)), Trying):
        return Guesses()
    general = Guesses()
    if failure.is_refusal and cuts:
        if isinstance(filled := judged(Guesses(call=call, no_empty=True)), Trying):
            return Guesses(no_empty=True)
        if not filled.is_refusal:
            general, failure = Guesses(no_empty=True), filled
    for paths in dict.fromkeys(filter(None, [loose, loose + cuts])):
        kept = replace(general, call=call, recorded=paths, otherwise=failure.clause)
        if isinstance(probe := judged(kept), _Failure):
            continue
        for path in loose:  # each is generated again if that does no harm
            fewer = replace(kept, recorded=tuple(one for one in kept.recorded if one != path))
            if fewer.recorded and isinstance(other := judged(fewer), Trying):
                kept, probe = fewer, other
        if failure.is_refusal or (len(kept.recorded) > 1 and set(kept.recorded) - set(cuts)):
            return replace(kept, tied=tuple(_ties(probe)))
    return general
