"""Values of options that the kernel was called with and its reference refuses."""

from collections.abc import Iterator
from typing import Final

from kernelgauge.tools.capture.draft import Draft
from kernelgauge.tools.capture.inference import Guesses, Infer
from kernelgauge.tools.capture.trying import Params, Trying

_LITTLE_WORK: Final = 0.01  # of a search's units: options are checked before the work starts


def _refused(trying: Trying) -> Iterator[tuple[str, str]]:
    """Params and their values. Where a call has integers, generated ones may be the cause."""
    draft = trying.draft

    def raises(params: Params) -> bool:
        return trying.costs_more(params, _LITTLE_WORK) is None

    for param in (one for one in draft.lists() if not one.is_size):
        for code in param.values:
            call = min((at for at, one in enumerate(param.seen) if one == code), key=draft.size_of)
            params = dict(trying.case_of(call).params)
            if not any(draft.integers.counts[call : call + 1]) and raises(params):
                others = (params | {param.name: trying.value_of(one)} for one in param.values)
                if not all(map(raises, others)):
                    yield param.name, code


def without_refused_options(trying: Trying, infer: Infer) -> Infer:
    refused = list(_refused(trying))

    def inferred(guesses: Guesses) -> Draft:
        draft = infer(guesses)
        for name, code in refused:
            codes = ", ".join(one for own, one in refused if own == name)
            if (param := draft.params[name]).values[1:]:
                param.leave_out(code, f"Narrowed: the reference raises with {codes}")
        return draft

    return inferred
