"""Give each tensor of a draft every layout that the op is right in."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Final

from kernelgauge.generate.layouts import LAYOUTS
from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.case import PLAIN, Case, TensorSpec
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.options import holds
from kernelgauge.runner.capture.draft import Made
from kernelgauge.runner.capture.trying import Trying, outcome

_STEPS: Final = ("False", '"rows"', "True")  # the values of `contiguous`, the widest first
_SEARCHED: Final = 24  # cases


def _fails_with(trying: Trying, case: Case, field: str) -> Finding | None:
    trying.declare()
    for layout in (one for one in LAYOUTS if one != PLAIN.layout):
        change: dict[str, Any] = {field: (TensorSpec(layout=layout),)}
        if found := trying.findings(replace(case, **change)):
            return found[0]
    return None


def _tighten(trying: Trying, tensor: Made, made: Sequence[Made], case: Case) -> None:
    """Until the case passes, with all other tensors contiguous.

    A wrong result in the kind of layout that the tensor was seen in stays a finding.
    """
    others = [(one, one.contiguous) for one in made if one is not tensor]
    for one, _ in others:
        one.contiguous = _STEPS[-1]
    first = None
    while tensor.contiguous != _STEPS[-1] and (failure := _fails_with(trying, case, "specs")):
        is_refusal = failure.kind in (Kind.EXCEPTION, Kind.FALLBACK)
        if tensor.contiguous == tensor.seen_as and not is_refusal:
            break
        tensor.contiguous, first = _STEPS[_STEPS.index(tensor.contiguous) + 1], first or failure
    for one, contiguous in others:
        one.contiguous = contiguous
    if first:
        said = f"Pinned to its layout: with other strides {outcome(first)}."
        trying.draft.remark(tensor.argument, said)


def _thin_cases(trying: Trying, case: Case) -> Iterator[Case]:
    """With a size of 1, `reshape` and `contiguous` may return a view where they would copy."""
    for param in trying.draft.params.values():
        params = {**case.params, param.name: 1}
        if param.size and 1 in param.size and holds(trying.op.where, params):
            if not trying.findings(thin := replace(case, params=params)):
                yield thin


def _cases_failing_by_layout(trying: Trying) -> Iterator[Case]:
    """Their plain twins. Other options and integers may reach reads that a plain case does not."""
    trying.declare()
    for case in itertools.islice(Schedule(trying.op, trying.dtype, 1), _SEARCHED):
        plain = Case(case.params, case.dtype, case.seed)
        is_strided = any(one.layout != PLAIN.layout for one in case.specs)
        if is_strided and trying.findings(replace(plain, specs=case.specs)):
            if trying.findings(plain):
                return
            yield plain
            trying.declare()  # with the layouts that were tightened for it


def free_layouts(trying: Trying) -> None:
    draft = trying.draft
    parts = (part for parts in draft.inputs.values() for part in parts)
    made = [one for one in parts if isinstance(one, Made) and not one.before]
    trying.declare()
    case = next((one for one in trying.plain_cases() if not trying.findings(one)), None)
    for tensor in made:
        tensor.contiguous = _STEPS[0] if case else tensor.seen_as
    if case is None:
        return
    for tensor in made:
        _tighten(trying, tensor, made, trying.showing(case, tensor.argument))
    for other in itertools.chain(_thin_cases(trying, case), _cases_failing_by_layout(trying)):
        for tensor in made if _fails_with(trying, other, "specs") else ():
            _tighten(trying, tensor, made, other)
    if any("grad=True" in one.arguments for one in made):
        if failure := _fails_with(trying, case, "upstream"):
            draft.contiguous_upstream = True
            said = f"Pinned: with a strided upstream gradient {outcome(failure)}."
            draft.remark("contiguous_upstream=", said)
