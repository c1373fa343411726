"""Under `must_launch`, a result that does not depend on the kernels that were launched.

The call is repeated with launches that do nothing. The same bits alone prove little, since a ReLU
in place leaves positive values as they are. So one of two things must hold as well: nothing looks
at the memory that the kernels write, or every other case of the op gives the same bits too.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Final

import torch

from kernelgauge.bridge.modes.skipping import Reads, TooManyLaunches, skipping_launches
from kernelgauge.bridge.torch.dispatch.value_checks import raising_as_on_a_cpu
from kernelgauge.generate.copies import first_difference, tensors
from kernelgauge.generate.schedule import Schedule
from kernelgauge.judge.outputs import Outputs
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op, without_addresses
from kernelgauge.trial.calls.fresh_run import fresh_run
from kernelgauge.trial.calls.lost_context import (
    guarded_sample,
    require_context,
    stops_the_trial,
    surviving_asserts,
)
from kernelgauge.trial.calls.sides import Side
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import CallRecord
from kernelgauge.workers import isolation

_OTHER_CASES: Final = 30  # enough for each kind of value to come up
_MESSAGE: Final = "so only PyTorch is checked: the result is the same when the launches do nothing"


@dataclass(frozen=True)
class _Skipped:
    """A forward pass whose launches did nothing."""

    is_same: bool  # Its results have the bits of the real ones.
    is_unread: bool = False  # nothing took or returned memory that the kernels would have written


def _forward_only(sample: Sample) -> Sample:
    return replace(sample, steps=sample.steps[:1], upstream={})


def _results(outputs: Outputs) -> dict[str, torch.Tensor]:
    found = tensors(outputs.values).items()
    return {name: values for name, values in found if name not in outputs.gradients}


def _skipped(
    op: Op, sample: Sample, platform: Platform, real: Mapping[str, torch.Tensor], launches: int
) -> _Skipped:
    """Call the kernel with launches that do nothing, and compare its results with the `real` ones.

    If that call crashes, raises or keeps launching, it does depend on what the kernels write.
    """
    key = without_addresses(f"{op.name} with no launches {sample.case}")
    if isolation.loss_at(key):
        return _Skipped(is_same=False)
    device, tuning = platform.device, platform.tuning(sample.case.config)
    try:
        with (
            # One assert on unwritten values shows for all cases that the op reads them.
            surviving_asserts(device, "a call with no launches", op.name),
            isolation.guard(key),
            raising_as_on_a_cpu(device),
            skipping_launches(device, platform.gpu_for(op), tuning, 2 * launches) as mode,
        ):
            [outputs] = Side(op, op.kernel, _forward_only(sample), device, Reads(mode)).run()
    except (Exception, SystemExit, TooManyLaunches) as error:
        if stops_the_trial(error, device):
            raise
        require_context(device)
        return _Skipped(is_same=False)
    if platform.is_hardware and not mode.launches:  # A kept `CompiledKernel` cannot be skipped.
        return _Skipped(is_same=False)
    is_returned = mode.holds_unwritten(list(tensors(outputs.live).values()))
    is_same = first_difference(_results(outputs), real) is None
    # A kernel that stores through a table of addresses names no memory, so this cannot be told.
    is_unread = bool(mode.unwritten) and not (mode.is_missed or is_returned)
    return _Skipped(is_same, is_unread)


def _is_same_without_launches(op: Op, case: Case, platform: Platform) -> bool | None:
    """None if the case launches nothing, or has a fault, which is for the search to find."""
    key = without_addresses(f"{op.name} for its launches {case}")
    if isolation.loss_at(key):
        return None
    device = platform.device
    try:
        sample = _forward_only(guarded_sample(op, case, device))
        other = _forward_only(guarded_sample(op, replace(case, seed=case.seed + 1), device))
        with isolation.guard(key):
            [outputs], launches = fresh_run(op, sample, platform)
            fresh_run(op, other, platform)  # No buffer that the op keeps may still hold the result.
    except (Exception, SystemExit) as error:
        if stops_the_trial(error, device):
            raise
        return None
    if not launches:
        return None
    return _skipped(op, sample, platform, _results(outputs), len(launches)).is_same


def _launches_change_nothing(op: Op, dtype: torch.dtype, platform: Platform) -> bool:
    """Whether some of the op's cases launch a kernel, and each gives the same result without."""
    has_evidence = False
    for case in itertools.islice(Schedule(op, dtype, 0), _OTHER_CASES):
        is_same = _is_same_without_launches(op, case, platform)
        if is_same is None:
            continue
        if not is_same:
            return False
        has_evidence = True
    return has_evidence


def check(record: CallRecord) -> Iterator[Finding]:
    op, sample = record.op, record.sample
    if not (op.must_launch and record.step == 1 and record.forward_launches):
        return
    if record.is_empty or sample.case.guarantee:
        return
    platform = record.platform
    skipped = _skipped(op, sample, platform, _results(record.outputs), record.forward_launches)
    if not skipped.is_same:
        return
    if skipped.is_unread:
        yield Finding(Kind.FALLBACK, f"nothing uses what its kernels write, {_MESSAGE}")
        return
    memory = record.search_memory
    if memory.launches_change_nothing is None:
        memory.launches_change_nothing = _launches_change_nothing(op, sample.case.dtype, platform)
    if memory.launches_change_nothing:
        yield Finding(Kind.FALLBACK, f"its kernels change no case's result, {_MESSAGE}")
