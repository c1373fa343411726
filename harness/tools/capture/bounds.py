"""Which size an input's indices stay below.

The ids of 8 experts may all lie below a count of 7 tokens by chance. If the op raises once that
size is much larger, the next size that the values suggest is tried.
"""

from dataclasses import replace
from typing import Final

from kernelgauge.model.case import Case
from kernelgauge.tools.capture.inference import Guesses, Infer
from kernelgauge.tools.capture.trying import Trying

_SIZES_TRIED: Final = 3  # for one tensor
_GROWTH: Final = 4
_DRAWS: Final = 4
_MOST_WORK: Final = 4.0  # in units of `work_of`


def _raises_when_larger(trying: Trying, path: str) -> bool:
    params = trying.seen | {
        name: _GROWTH * trying.seen[name] for name in trying.draft.bounds[path].names
    }
    if trying.costs_more(params, _MOST_WORK):
        return False
    return any(trying.reference_raises(Case(params, trying.dtype, seed)) for seed in range(_DRAWS))


def with_true_bounds(trying: Trying, infer: Infer, guesses: Guesses) -> Guesses:
    """If the reference raises with every size that is tried, the first guess stays."""
    for path in infer(guesses).bounds:
        tried = guesses
        for _ in range(_SIZES_TRIED):
            if path not in (draft := infer(tried)).bounds:
                break
            if not _raises_when_larger(trying.other(draft), path):
                guesses = tried
                break
            wrong = (path, draft.axes_naming(draft.bounds[path]))
            tried = replace(tried, wrong_bounds=(*tried.wrong_bounds, wrong))
    return guesses
