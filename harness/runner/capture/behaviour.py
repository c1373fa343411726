"""Fit a draft to what the kernel returns and overwrites, and to whether it has a dry run."""

import itertools
from typing import Final

import torch

from kernelgauge.generate.copies import same_bits, tensors
from kernelgauge.model.case import Case
from kernelgauge.model.findings import Kind
from kernelgauge.model.tree import is_under
from kernelgauge.runner.capture.calling import taking
from kernelgauge.runner.capture.trying import Trying
from kernelgauge.runner.process import isolation
from kernelgauge.runner.trial.workloads import dry_run

_DRY_RUN_S: Final = 300.0


def match_results(trying: Trying) -> None:
    """A kernel often returns more than its reference, such as what its backward pass needs."""
    draft, sample = trying.draft, trying.sample(case := Case(trying.seen, trying.dtype))
    expected, actual = trying.reference(sample), trying.kernel(case, sample)
    count = len(expected.result) if isinstance(expected.result, tuple | list) else 1
    if not actual or not isinstance(actual.result, tuple | list) or expected.result is None:
        return
    if isinstance(expected.result, torch.Tensor):
        draft.kernel = taking(draft.kernel, "0")
    elif isinstance(expected.result, tuple | list) and len(actual.result) > count:
        draft.kernel = taking(draft.kernel, f":{count}")
    else:
        return
    if len(actual.result) > count:
        draft.remark("kernel=", "Not checked: its further results, which the reference lacks.")


def _is_written(trying: Trying, argument: str) -> bool:
    """Whether the reference changes this input, in a case that has it."""
    for case in itertools.islice(trying.plain_cases(), 2):
        sample = trying.sample(trying.showing(case, argument, must_pass=False))
        after = tensors(trying.reference(sample).inputs)
        for path, before in tensors(sample.steps[0]).items():
            if is_under(path, argument) and not same_bits(before, after.get(path, before)):
                return True
    return False


def settle_writes(trying: Trying) -> None:
    """What only the kernel writes to is scratch, since there is nothing to compare it with."""
    draft, sample = trying.draft, trying.sample(next(trying.plain_cases()))
    outputs = trying.reference(sample)
    scratch = [name for name in draft.mutates if not _is_written(trying, name)]
    if outputs.result is None and scratch == draft.mutates:  # nothing would be left to check
        scratch = []
    draft.mutates = [name for name in draft.mutates if name not in scratch]
    draft.clobbers = list(map(repr, scratch))
    trying.declare()
    # Calls are watched only while they run forward. What is overwritten may depend on an option, or
    # on a size at which `contiguous()` makes no copy.
    has_backward = any(one.requires_grad for one in tensors(sample.steps[0]).values())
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
