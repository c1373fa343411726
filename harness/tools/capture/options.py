"""Values of options that the kernel was called with and its reference refuses."""

from collections.abc import Iterator
from typing import Final

from kernelgauge.tools.capture.draft import Draft
from kernelgauge.tools.capture.inference import Guesses, Infer
from kernelgauge.tools.capture.trying import Params, Trying

_LITTLE_WORK: Final = 0.01  # in units of `work_of`; a reference checks its options first


def _refused(trying: Trying) -> Iterator[tuple[str, str]]:
    """Each param and value that the reference refuses.

    Calls with integer tensors are left out, since the generated integers could be the cause.
    """
    draft = trying.draft

    def raises(params: Params) -> bool:
        return trying.costs_more(params, _LITTLE_WORK) is None

    for param in (listed for listed in draft.lists() if not listed.is_size):
        for code in param.values:
            call = min(
                (at for at, value in enumerate(param.seen) if value == code), key=draft.size_of
            )
            params = dict(trying.case_of(call).params)
            if not any(draft.integers.counts[call : call + 1]) and raises(params):
                others = (params | {param.name: trying.value_of(value)} for value in param.values)
                if not all(map(raises, others)):
                    yield param.name, code


def without_refused_options(trying: Trying, infer: Infer) -> Infer:
    refused = list(_refused(trying))

    def inferred(guesses: Guesses) -> Draft:
        draft = infer(guesses)
        for name, code in refused:
            codes = ", ".join(value for own, value in refused if own == name)
            if (param := draft.params[name]).values[1:]:
                param.leave_out(code, f"Narrowed: the reference raises with {codes}")
        return draft

    return inferred
