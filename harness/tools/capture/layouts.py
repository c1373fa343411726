"""Give each tensor of a draft every layout at which the op raises nothing.

A wrong result with some strides stays a finding, so a layout that shows one is never left out.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Final

from kernelgauge.generate.layouts import LAYOUTS
from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.case import PLAIN, Case, TensorSpec
from kernelgauge.model.options import holds
from kernelgauge.tools.capture.draft import Made
from kernelgauge.tools.capture.trying import Trying

_STEPS: Final = ("False", '"rows"', "True")  # the values of `contiguous`, the widest first
_STRIDED: Final = [(TensorSpec(layout=layout),) for layout in LAYOUTS if layout != PLAIN.layout]
_SEARCHED: Final = 24  # cases


def _is_silently_wrong(trying: Trying, cases: Sequence[Case]) -> bool:
    return any(not trying.refusal_of(case) and trying.silent_finding(case) for case in cases)


def _narrow(trying: Trying, tensor: Made, step: str, cases: Sequence[Case]) -> bool:
    """Set `contiguous` to `step` if the op raises in some case, unless that hides a fault."""
    trying.declare()
    if not any(map(trying.refusal_of, cases)):
        return False
    has_fault = _is_silently_wrong(trying, cases)
    before, tensor.contiguous = tensor.contiguous, step
    trying.declare()
    if has_fault and not _is_silently_wrong(trying, cases):
        tensor.contiguous = before
        return False
    return True


def _tighten(trying: Trying, tensor: Made, made: Sequence[Made], case: Case) -> None:
    """Narrow its layout until the op raises nothing, with all other tensors contiguous."""
    others = [(other, other.contiguous) for other in made if other is not tensor]
    for other, _ in others:
        other.contiguous = _STEPS[-1]
    strided = [replace(case, specs=specs) for specs in _STRIDED]
    for step in _STEPS[_STEPS.index(tensor.contiguous) + 1 :]:
        if not _narrow(trying, tensor, step, strided):
            break
        trying.draft.remark(tensor.argument, "Narrowed: the op raises with other strides.")
    for other, contiguous in others:
        other.contiguous = contiguous


def _cases_refused_by_layout(trying: Trying, first: Case) -> Iterator[Case]:
    """Plain cases that the op takes, and refuses with other strides.

    With a size of 1, `reshape` may return a view where it would copy. Other options and sizes may
    reach other assertions.
    """
    trying.declare()
    cases = list(itertools.islice(Schedule(trying.op, trying.dtype, 1), _SEARCHED))
    for param in trying.draft.params.values():
        thin = {**first.params, param.name: 1}
        if param.size and 1 in param.size and holds(trying.op.where, thin):
            cases += [Case(thin, first.dtype, specs=specs) for specs in _STRIDED]
    for case in cases:
        plain = Case(case.params, case.dtype, case.seed)
        specs = tuple(TensorSpec(layout=spec.layout) for spec in case.specs)
        if trying.refusal_of(replace(plain, specs=specs)) and not trying.refusal_of(plain):
            before = trying.draft.text()
            yield plain
            trying.declare()
            if trying.draft.text() == before:  # The refusal stays, so the check fails already.
                return


def _narrow_upstream(trying: Trying, case: Case) -> None:
    """Make upstream gradients contiguous if the op raises otherwise, unless that hides a fault."""
    trying.declare()
    cases = [replace(case, upstream=specs) for specs in _STRIDED]
    if not any(map(trying.refusal_of, cases)):
        return
    if _is_silently_wrong(trying, [case]) or not _is_silently_wrong(trying, cases):
        trying.draft.contiguous_upstream = True
        remark = "Narrowed: the op raises with a strided upstream gradient."
        trying.draft.remark("contiguous_upstream=", remark)


def free_layouts(trying: Trying) -> None:
    draft = trying.draft
    parts = (part for parts in draft.inputs.values() for part in parts)
    made = [part for part in parts if isinstance(part, Made) and not part.before]
    trying.declare()
    case = next(trying.plain_cases())
    shown = [trying.showing(case, tensor.argument) for tensor in made]
    for tensor in made:
        tensor.contiguous = _STEPS[0]
    for tensor, with_it in zip(made, shown, strict=True):
        _tighten(trying, tensor, made, with_it)
    for other in _cases_refused_by_layout(trying, case):
        for tensor in made:
            _tighten(trying, tensor, made, other)
    if any("grad=True" in tensor.arguments for tensor in made):
        _narrow_upstream(trying, case)
