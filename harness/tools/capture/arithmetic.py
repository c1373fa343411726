"""Sizes that were a multiple, a product or a count of blocks of others in every call.

A few calls fit such a rule by chance, as 8 and 4 experts do with the top 2 and the top 1. So a size
follows the rule only if the op raises where it falls short of the rule.
"""

from dataclasses import replace
from typing import Final

from kernelgauge.tools.capture.draft import Extent, Param
from kernelgauge.tools.capture.inference import Guesses, Infer
from kernelgauge.tools.capture.trying import Trying

_CALLS_TRIED: Final = 2  # each with another value of the size
_LEAST_TRIED: Final = 2  # A size of 1 is broadcast, so it tells nothing.
_MOST_WORK: Final = 4.0  # in units of `work_of`, for any call but the smallest


def _form(extent: Extent) -> tuple[int, Extent]:
    """All of an extent but the names of its params, which differ between drafts."""
    return len(extent.names), replace(extent, names=())


def _raises_below(trying: Trying, param: Param) -> bool:
    """Whether the op takes the calls that are tried, and raises with this size alone lowered."""
    tried: set[int] = set()
    for call in sorted(range(trying.draft.calls), key=trying.draft.size_of):
        size, params = param.seen[call], dict(trying.case_of(call).params)
        if size is None or size <= _LEAST_TRIED or size in tried:
            continue
        if len(tried) == _CALLS_TRIED or (tried and trying.costs_more(params, _MOST_WORK)):
            break
        if trying.refusal(params):
            break
        for lower in (max(size // 2, _LEAST_TRIED), size - 1):
            if not trying.refusal(params | {param.name: lower}):
                return False
        tried.add(size)
    return bool(tried)


def with_needed_rules(trying: Trying, infer: Infer, guesses: Guesses) -> Guesses:
    """`trying` has the draft of these guesses, in which no size follows from another."""
    draft = trying.draft
    sizes = [param for param in draft.params.values() if param.size]
    for param in sorted(sizes, key=lambda size: size.values[-1]):
        if not (axes := draft.axes_of(param.name)):
            continue
        path, at = axes[0]
        related = replace(guesses, related=(*guesses.related, *axes))
        has_rule = _form(infer(related).shapes[path][at]) != _form(draft.shapes[path][at])
        if has_rule and _raises_below(trying, param):
            guesses = related
    return guesses
