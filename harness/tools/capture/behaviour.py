"""Fit a draft to what the kernel returns and overwrites, and to whether it has a dry run."""

import itertools
from typing import Final

import torch

from kernelgauge.generate.copies import same_bits, tensors
from kernelgauge.model.case import Case
from kernelgauge.model.tree import is_under
from kernelgauge.tools.capture.calling import indexed
from kernelgauge.tools.capture.trying import Trying
from kernelgauge.trial.workloads.dry_runs import dry_run
from kernelgauge.workers import isolation

_DRY_RUN_S: Final = 300.0


def match_results(trying: Trying) -> None:
    """A kernel often returns more than its reference, such as what its backward pass needs."""
    draft, sample = trying.draft, trying.sample(case := Case(trying.seen, trying.dtype))
    expected, actual = trying.reference(sample), trying.kernel(case, sample)
    count = len(expected.result) if isinstance(expected.result, tuple | list) else 1
    if not actual or not isinstance(actual.result, tuple | list) or expected.result is None:
        return
    if isinstance(expected.result, torch.Tensor):
        draft.kernel = indexed(draft.kernel, "0")
    elif isinstance(expected.result, tuple | list) and len(actual.result) > count:
        draft.kernel = indexed(draft.kernel, f":{count}")
    else:
        return
    if len(actual.result) > count:
        draft.remark("kernel=", "Not checked: the results that only the kernel returns.")


def _is_written(trying: Trying, argument: str) -> bool:
    """Whether the reference changes this input, in a case that has it."""
    for case in itertools.islice(trying.plain_cases(), 2):
        sample = trying.sample(trying.showing(case, argument))
        after = tensors(trying.reference(sample).inputs)
        for path, before in tensors(sample.steps[0]).items():
            if is_under(path, argument) and not same_bits(before, after.get(path, before)):
                return True
    return False


def settle_writes(trying: Trying) -> None:
    """An input that only the kernel writes to is left undeclared, so that it is a finding."""
    draft, sample = trying.draft, trying.sample(next(trying.plain_cases()))
    outputs = trying.reference(sample)
    scratch = [name for name in draft.mutates if not _is_written(trying, name)]
    if outputs.result is None and scratch == draft.mutates:  # nothing would be left to check
        scratch = []
    draft.mutates = [name for name in draft.mutates if name not in scratch]
    if scratch:
        draft.remark(
            "mutates=",
            "The kernel overwrites inputs that the reference leaves alone. "
            f"If that is intended, add clobbers={scratch}.",
        )


def settle_workloads(trying: Trying) -> None:
    """A workload that has no dry run, as when a wrapper calls `item()`, leaves the op unchecked.

    The workloads stay if any of them shows a fault.
    """
    trying.declare()
    draft, op, trials = trying.draft, trying.op, []
    for workload in op.workloads:
        isolation.expect_silence(_DRY_RUN_S)
        trials.append(dry_run(op, Case(workload.params, workload.dtypes[0]), trying.platform.gpu))
    reasons = [trial.unchecked for trial in trials if trial.unchecked]
    if reasons and not any(trial.findings for trial in trials):
        draft.workloads = []
        draft.remark(
            "workloads=", f"No workloads, since their dry run is incomplete: {reasons[0]}."
        )
