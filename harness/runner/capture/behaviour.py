"""Fit a draft to what the kernel returns and overwrites, and to the layouts and runs it takes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Final

import torch

from kernelgauge.generate.build import build_sample
from kernelgauge.generate.copies import same_bits, tensors
from kernelgauge.generate.layouts import LAYOUTS
from kernelgauge.model.case import PLAIN, Case, TensorSpec
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.options import holds
from kernelgauge.model.tree import is_under
from kernelgauge.runner.capture.calling import taking
from kernelgauge.runner.capture.draft import Made
from kernelgauge.runner.capture.trying import Trying
from kernelgauge.runner.process import isolation
from kernelgauge.runner.trial.fresh_run import fresh_run
from kernelgauge.runner.trial.sides import Side
from kernelgauge.runner.trial.workloads import dry_run

_DRY_RUN_S: Final = 300.0


def outcome(failure: Finding) -> str:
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
    sample = build_sample(op, next(_plain_cases(trying)), device)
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
    # Calls are watched only while they run forward. What is overwritten may depend on an option, or
    # on a size at which `contiguous()` makes no copy.
    has_backward = any(one.requires_grad for one in before.values())
    for params in (trying.seen, *trying.accepted) if has_backward else ():
        for finding in trying.findings(Case(params, trying.dtype), judged=False):
            if finding.kind is Kind.INPUT_MODIFIED:
                owners = [repr(name) for name in draft.inputs if is_under(finding.subject, name)]
                draft.clobbers += ["kg.UPSTREAM"] if "upstream" in finding.message else owners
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


def _showing(trying: Trying, case: Case, argument: str) -> Case:
    """This case, or one with another flag set, in which an input is neither None nor broadcast."""

    def elements(one: Case) -> int:
        inputs = tensors(build_sample(trying.op, one, trying.platform.device).steps[0])
        return sum(tensor.numel() for path, tensor in inputs.items() if is_under(path, argument))

    unset = (name for name, value in case.params.items() if value is False)
    flagged = (replace(case, params={**case.params, name: True}) for name in unset)
    allowed = (one for one in flagged if holds(trying.op.where, one.params))
    fuller = (one for one in allowed if elements(one) > elements(case))
    return next((one for one in fuller if not trying.findings(one)), case)


def free_layouts(trying: Trying) -> None:
    """Each tensor gets every layout that the op is right in, and all that it was seen in."""
    draft = trying.draft
    parts = (part for parts in draft.inputs.values() for part in parts)
    made = [one for one in parts if isinstance(one, Made) and not one.before]
    trying.declare()
    case = next((one for one in _plain_cases(trying) if not trying.findings(one)), None)
    allowed = {}
    for tensor in made:
        failure, argument = None, tensor.path.partition("[")[0]
        own = case and _showing(trying, case, argument)
        for layouts in ("False", '"rows"', "True") if case else (tensor.seen_as,):
            tensor.contiguous = layouts
            if own is None or tensor.contiguous == tensor.seen_as:
                break
            if (found := _fails_with(trying, own, "specs")) is None:
                break
            failure = failure or found
        allowed[tensor.path], tensor.contiguous = tensor.contiguous, "True"
        if failure:
            said = f"Pinned to its layout: with other strides {outcome(failure)}."
            draft.remark(argument, said)
    if case and any("grad=True" in one.arguments for one in made):
        if failure := _fails_with(trying, case, "upstream"):
            draft.contiguous_upstream = True
            said = f"Pinned: with a strided upstream gradient {outcome(failure)}."
            draft.remark("contiguous_upstream=", said)
    for tensor in made:
        tensor.contiguous = allowed[tensor.path]


def settle_workloads(trying: Trying) -> None:
    """A workload that has no dry run, as when a wrapper calls `item()`, leaves the op unchecked."""
    trying.declare()
    draft, op = trying.draft, trying.op
    for workload in op.workloads:
        isolation.expect_silence(_DRY_RUN_S)
        trial = dry_run(op, Case(workload.params, workload.dtypes[0]), trying.platform.gpu)
        if trial.unchecked:
            draft.workloads = []
            draft.remark("workloads=", f"No workloads, so this is not checked: {trial.unchecked}.")
            return
