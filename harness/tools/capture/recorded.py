"""Integers that follow a rule which was not inferred, as a page table and its lengths do.

If the op raises on generated integers, and not on those of a call at the same sizes, the draft
lists the call's and says so. A wrong result on generated integers stays a finding.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from kernelgauge.model.case import Case
from kernelgauge.model.options import holds
from kernelgauge.tools.capture.draft import Param
from kernelgauge.tools.capture.inference import Guesses, Infer
from kernelgauge.tools.capture.trying import Trying

_KERNEL_DRAWS: Final = 4
_REFERENCE_DRAWS: Final = 30  # The reference must accept all, or a search would end in an error.
# These are in units of `work_of`, for the call that every case will be like.
_LITTLE_WORK: Final = 0.1
_MOST_WORK: Final = 4.0
_CALLS_TRIED: Final = 4


def _raises(trying: Trying, infer: Infer, guesses: Guesses) -> bool:
    """Whether the op raises on some draw of these guesses, at the sizes of their call."""
    probe = trying.other(infer(guesses), guesses.call)
    cases = [Case(probe.seen, probe.dtype, seed) for seed in range(_REFERENCE_DRAWS)]
    if any(map(probe.reference_raises, cases)):
        return True
    return any(map(probe.refusal_of, cases[:_KERNEL_DRAWS]))


def _call_to_keep(trying: Trying) -> int | None:
    """Among the calls that are cheap to run, the one with the most integers."""
    counts = trying.draft.integers.counts
    calls = sorted((at for at, count in enumerate(counts) if count), key=lambda at: -counts[at])
    least = min(calls, key=trying.draft.size_of, default=None)
    for case, at in ((trying.case_of(at), at) for at in calls[:_CALLS_TRIED]):
        if trying.costs_more(dict(case.params), _LITTLE_WORK) is False:
            return at
    if least is None or trying.costs_more(dict(trying.case_of(least).params), _MOST_WORK):
        return None
    return least


def settle_integers(trying: Trying, infer: Infer, known: Guesses) -> Guesses:
    """The guesses under which the op accepts the draft's integer tensors."""
    call = _call_to_keep(trying)
    if call is None or not _raises(trying, infer, replace(known, call=call)):
        return known
    cuts, loose, _ = trying.draft.integers
    if cuts and not _raises(trying, infer, replace(known, call=call, no_empty=True)):
        return replace(known, no_empty=True)
    for paths in dict.fromkeys(filter(None, [loose, loose + cuts])):
        kept = replace(known, call=call, recorded=paths)
        if _raises(trying, infer, kept):
            continue
        for path in loose:  # Each is generated again if the op takes that.
            fewer = replace(kept, recorded=tuple(other for other in kept.recorded if other != path))
            if fewer.recorded and not _raises(trying, infer, fewer):
                kept = fewer
        return kept
    return known


def _other_values(probe: Trying, param: Param) -> Iterator[object]:
    now = probe.seen[param.name]
    if param.size:
        yield from (size for size in (now // 2, 2 * now) if size)
    else:
        yield from (value for value in map(probe.value_of, param.values) if value != now)


def tied_params(probe: Trying) -> tuple[str, ...]:
    """The params that must stay as in the call, since the op raises when they change."""
    tied = []
    for name, param in probe.draft.params.items():
        cases = (probe.seen | {name: value} for value in _other_values(probe, param))
        if any(holds(probe.op.where, params) and probe.refusal(params) for params in cases):
            tied.append(name)
    return tuple(tied)
