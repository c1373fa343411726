"""Fit a draft to what the kernel returns, what it overwrites and the layouts that it takes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from kernelgauge.generate.build import build_sample
from kernelgauge.generate.copies import same_bits, tensors
from kernelgauge.generate.layouts import LAYOUTS
from kernelgauge.model.case import PLAIN, Case, TensorSpec
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.tree import is_under
from kernelgauge.runner.capture.calling import taking
from kernelgauge.runner.capture.draft import Made
from kernelgauge.runner.capture.trying import Trying
from kernelgauge.runner.process import isolation
from kernelgauge.runner.trial.fresh_run import fresh_run
from kernelgauge.runner.trial.sides import Side


def _outcome(failure: Finding) -> str:
    if failure.kind is Kind.EXCEPTION:
        return "it raises"
    return f"it goes wrong in silence ({failure.kind}), which is a fault if callers may pass them"


def match_results(trying: Trying) -> None:
    """A kernel often returns more than its reference, such as what its backward pass needs."""
    draft, op, device = trying.draft, trying.op, trying.platform.device
    sample = build_sample(op, Case(trying.seen, trying.dtype), device)
    [expected] = Side(op, op.reference or op.kernel, sample, device, leads=True).run()
    if isolation.loss_at(key := repr(trying.seen)):
        return
    try:
        with isolation.guard(key):
            [actual], _ = fresh_run(op, sample, trying.platform)
    except (KernelFault, Unsupported):
        return
    count = len(expected.result) if isinstance(expected.result, tuple | list) else 1
    if not isinstance(actual.result, tuple | list) or expected.result is None:
        return
    if isinstance(expected.result, torch.Tensor):
        draft.kernel = taking(draft.kernel, "0")
    elif isinstance(expected.result, tuple | list) and len(actual.result) > count:
        draft.kernel = taking(draft.kernel, f":{count}")
    else:
        return
    if len(actual.result) > count:
        draft.remark("kernel=", "Not checked: its further results, which the reference lacks.")


def _plain_cases(trying: Trying) -> Iterator[Case]:
    return (Case(params, trying.dtype) for params in (*trying.accepted[:2], trying.seen))


def settle_writes(trying: Trying) -> None:
    """What only the kernel writes to is scratch, since there is nothing to compare it with."""
    draft, op, device = trying.draft, trying.op, trying.platform.device
    sample = build_sample(op, case := next(_plain_cases(trying)), device)
    [outputs] = Side(op, op.reference or op.kernel, sample, device, leads=True).run()
    before, after = tensors(sample.steps[0]), tensors(outputs.inputs)
    written = [
        path for path in before if not same_bits(before[path], after.get(path, before[path]))
    ]
    scratch = [n for n in draft.mutates if not any(is_under(path, n) for path in written)]
    if outputs.result is None:  # all that it gives is in its inputs
        scratch = []
    draft.mutates = [name for name in draft.mutates if name not in scratch]
    draft.clobbers = list(map(repr, scratch))
    trying.declare()
    for tried in (case, replace(case, params=trying.seen)):
        found = [one for one in trying.findings(tried) if one.kind is Kind.INPUT_MODIFIED]
        # Calls are watched only while they run forward.
        for finding in found if any(one.requires_grad for one in before.values()) else ():
            owners = [repr(name) for name in draft.inputs if is_under(finding.subject, name)]
            is_upstream = "upstream" in finding.message
            draft.clobbers += ["kg.UPSTREAM"] if is_upstream else owners
    draft.clobbers = list(dict.fromkeys(draft.clobbers))
    if draft.clobbers:
        draft.remark(
            "clobbers=",
            "The kernel overwrites these and the reference does not. Is that meant?",
        )


def _fails_with(trying: Trying, case: Case, field: str) -> Finding | None:
    trying.declare()
    for layout in (one for one in LAYOUTS if one != PLAIN.layout):
        change: dict[str, Any] = {field: (TensorSpec(layout=layout),)}
        if found := trying.findings(replace(case, **change)):
            return found[0]
    return None


def free_layouts(trying: Trying) -> None:
    """Each tensor gets every layout that the op is right in, and all that it was seen in."""
    draft = trying.draft
    made = [part for parts in draft.inputs.values() for part in parts if isinstance(part, Made)]
    trying.declare()
    case = next((one for one in _plain_cases(trying) if not trying.findings(one)), None)
    allowed = {}
    for tensor in made:
        failure = None
        for layouts in ("False", '"rows"', "True") if case else (tensor.seen_as,):
            tensor.contiguous = layouts
            if case is None or tensor.contiguous == tensor.seen_as:
                break
            if (found := _fails_with(trying, case, "specs")) is None:
                break
            failure = failure or found
        allowed[tensor.path], tensor.contiguous = tensor.contiguous, "True"
        if failure:
            said = f"Pinned to its layout: with other strides {_outcome(failure)}."
            draft.remark(tensor.path.partition("[")[0], said)
    if case and any("grad=True" in one.arguments for one in made):
        if failure := _fails_with(trying, case, "upstream"):
            draft.contiguous_upstream = True
            said = f"Pinned: with a strided upstream gradient {_outcome(failure)}."
            draft.remark("contiguous_upstream=", said)
    for tensor in made:
        tensor.contiguous = allowed[tensor.path]
