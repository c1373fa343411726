"""The steps that fit a draft to its op, by trying it.

Only an exception takes a case out of the check. Whatever goes wrong in silence stays a finding.
"""

from dataclasses import replace
from typing import Final

from kernelgauge.model.op import Op
from kernelgauge.tools.capture import behaviour, coincidences, layouts, narrowing, recorded
from kernelgauge.tools.capture.arithmetic import with_needed_rules
from kernelgauge.tools.capture.bounds import with_true_bounds
from kernelgauge.tools.capture.draft import Draft
from kernelgauge.tools.capture.excluded import keep_excluded_fault
from kernelgauge.tools.capture.inference import Guesses, Infer
from kernelgauge.tools.capture.options import without_refused_options
from kernelgauge.tools.capture.trying import Trying

_MOST_SPLITS: Final = 3  # of one param; the three sizes of a square matrix product take two


def _guesses(trying: Trying, infer: Infer) -> Guesses:
    guesses = with_true_bounds(trying, infer, Guesses())
    guesses = recorded.settle_integers(trying.other(infer(guesses)), infer, guesses)
    guesses = with_needed_rules(trying.other(infer(guesses), guesses.call), infer, guesses)
    if guesses.recorded:
        tied = recorded.tied_params(trying.other(infer(guesses), guesses.call))
        guesses = replace(guesses, tied=tied)
    return guesses


def _narrow(trying: Trying) -> Op:
    """Returns the op from before its params were narrowed."""
    behaviour.match_results(trying)
    trying.declare()
    wide = trying.op
    narrowing.narrow_params(trying)
    behaviour.settle_writes(trying)
    trying.declare()
    return wide


def fit(trying: Trying, infer: Infer) -> Draft:
    infer = without_refused_options(trying, infer)
    guesses = _guesses(trying, infer)
    trying = trying.other(infer(guesses), guesses.call)
    if why := trying.refusal(trying.seen):
        trying.draft.edits.append(f"with the sizes of a call that was seen, {why}")
        return trying.draft
    wide = _narrow(trying)
    if not guesses.recorded:
        for _ in range(_MOST_SPLITS):
            if not (apart := coincidences.separable(trying, infer, guesses)):
                break
            guesses = replace(guesses, apart=[*guesses.apart, *apart])
            guesses = with_true_bounds(trying, infer, guesses)
            trying = trying.other(infer(guesses))
            wide = _narrow(trying)
        coincidences.mark_pinned(trying.draft)
    keep_excluded_fault(trying, wide)
    narrowing.add_long_cases(trying)
    layouts.free_layouts(trying)
    behaviour.settle_workloads(trying)
    return trying.draft
