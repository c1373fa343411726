"""The first task of `bench`: no time is published for a wrong result."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

import torch

from kernelgauge.bench.accuracy import measure_accuracy
from kernelgauge.bench.approval import Approval, CallSketch
from kernelgauge.bench.costs import dry_run_plan
from kernelgauge.bench.emulated_workload import emulators_findings
from kernelgauge.bench.findings import note_known
from kernelgauge.bench.full_size import NEEDS_A_GPU, call_in_full
from kernelgauge.bench.plan import (
    ERROR,
    FINDING,
    INFO,
    UNCHECKED,
    BenchSettings,
    Cell,
    Emit,
    Verified,
)
from kernelgauge.bench.spot_check import SpotCheck, at_workload, on_small_cases, platform_of
from kernelgauge.bench.subjects import as_op, is_compared, subjects_of
from kernelgauge.measure.costs.size import size_of_inputs
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op, OpRef
from kernelgauge.model.options import Size, holds
from kernelgauge.model.tree import GRAD, RESULT, is_under
from kernelgauge.reports.store.schema import KERNEL, REFERENCE
from kernelgauge.trial.ledger import Ledger
from kernelgauge.workers import device_lock
from kernelgauge.workers.memory import memory_budget

# Results, saved tensors, gradients and the copies that restore inputs come on top of the inputs.
_PEAK_OVER_INPUTS = 6
_SMALL_SIZE = 64  # a multiple of what matrix libraries ask for


@functools.cache
def _on_small_cases(
    op: Op, ref: OpRef, dtype: torch.dtype, device: str, cap_gib: float | None
) -> SpotCheck:
    return on_small_cases(op, ref, dtype, platform_of(op, device), cap_gib)


def verify(op: Op, cell: Cell, settings: BenchSettings, emit: Emit) -> None:
    try:
        _verify(op, cell, settings, emit)
    except DeclarationError as error:
        emit(cell.note(ERROR, str(error)))


def _verify(op: Op, cell: Cell, settings: BenchSettings, emit: Emit) -> None:
    device, cap = settings.device, settings.memory_cap
    spot = small = _on_small_cases(op, cell.ref, cell.dtype, device, cap)
    note_known(cell, spot.known, emit)
    if spot.returned and not spot.reasons:
        if device == "cpu" and not spot.launched and (message := _lack_of_memory(op, cell)):
            return emit(cell.note(UNCHECKED, message, "memory"))
        ledger = replace(small.ledger, workloads={}, engines=set(small.ledger.engines))
        platform = platform_of(op, device)
        spot = at_workload(op, ledger, cell, platform, cap)
        note_known(cell, spot.known, emit)
        if platform.is_hardware and (spot.is_blunt or not spot.reasons):
            emit("emulating the workload")
            if (findings := emulators_findings(op, ledger, cell, platform, cap)) is not None:
                spot.findings, spot.unchecked = findings, []

    needs_nvidia = spot.ledger.needs_nvidia
    if spot.findings:
        finding = spot.findings[0]
        emit(cell.note(FINDING, f"not timed, as it is wrong: {finding.message}", finding.kind))
    if spot.unchecked:
        reason = spot.unchecked[0]
        emit(cell.note(UNCHECKED, f"not timed, as it could not be checked: {reason}", "result"))
    if spot.reasons or not spot.returned:
        return emit(Verified(cell, (), spot.launched, needs_nvidia=needs_nvidia))
    if cell.index == 0 and (params := _cut_down(op, cell)) is not None:
        # The builder may refuse these sizes.
        with contextlib.suppress(DeclarationError), device_lock.shared(torch.device(device)):
            for cost in measure_accuracy(op, cell, params, device):
                emit(cost)
    if device == "cpu" and spot.launched:
        return emit(Verified(cell, (KERNEL,), launched=True, needs_nvidia=needs_nvidia))
    emit(replace(_with_rivals(op, cell, spot, settings, emit), needs_nvidia=needs_nvidia))


def _with_rivals(
    op: Op, cell: Cell, kernel: SpotCheck, settings: BenchSettings, emit: Emit
) -> Verified:
    """Check the baselines. One that is wrong or cannot run is left out, and the op still passes."""
    device, products = settings.device, kernel.ledger.products
    platform = platform_of(op, device)
    in_full = functools.cache(lambda subject: call_in_full(op, cell, subject, platform))

    def judge(subject: str, has_backward: bool = True) -> SpotCheck:
        ledger = Ledger(as_op(op, subject, has_backward=has_backward), products=products)
        spot = at_workload(op, ledger, cell, platform, settings.memory_cap)
        if has_backward and {finding.kind for finding in spot.findings} == {Kind.GRADIENT}:
            call = in_full(subject)
            if isinstance(call, CallSketch) and not call.has_backward:
                return judge(subject, has_backward=False)
        return spot

    right, judged = [], {KERNEL: kernel}
    for subject in subjects_of(op):
        emit(subject)
        reasons = []
        if not is_compared(op, subject):
            reasons = _misshapen(op, in_full(subject), in_full(KERNEL))
        elif subject not in (KERNEL, REFERENCE):
            judged[subject] = spot = judge(subject)
            if spot.launched and device == "cpu":
                reasons = [NEEDS_A_GPU]
            elif not (spot.is_blunt and kernel.is_blunt):  # If both are, the reference is why.
                reasons = spot.reasons
        if reasons:
            emit(cell.note(INFO, f"{subject} was not timed: {reasons[0]}", subject))
        else:
            right.append(subject)

    approvals = {}
    for subject in right:
        if device == "cuda" and subject in judged:
            call = in_full(subject)
            checked = call if isinstance(call, CallSketch) else None
            approvals[subject] = Approval(frozenset(judged[subject].trials), checked)
    return Verified(cell, tuple(right), kernel.launched, products, approvals)


def _misshapen(op: Op, baseline: CallSketch | str, kernel: CallSketch | str) -> list[str]:
    """How the outputs of a baseline that is not compared differ from the kernel's in form."""
    if isinstance(baseline, str):
        return [baseline]
    if isinstance(kernel, str):
        return [f"the kernel gave no shapes to hold it to: {kernel}"]
    # Autograd itself checks the shapes of gradients.
    theirs, ours = (
        {name: list(item.shape) for name, item in call.outputs.items() if not name.endswith(GRAD)}
        for call in (baseline, kernel)
    )
    names = list(dict.fromkeys([*ours, *theirs]))
    returns = [any(is_under(name, RESULT) for name in side) for side in (theirs, ours)]
    if op.mutates and not all(returns):  # An op in place may return None.
        names = [name for name in names if not is_under(name, RESULT)]
    if not all(name in ours and name in theirs for name in names):
        return [f"it gives {', '.join(theirs) or 'no tensor'}; the kernel gives {', '.join(ours)}"]
    return [
        f"{name} has shape {theirs[name]}; the kernel's has {ours[name]}"
        for name in names
        if theirs[name] != ours[name]
    ]


def _lack_of_memory(op: Op, cell: Cell) -> str | None:
    """A message if the workload at its full size is too large to time on this machine's CPU."""
    size = size_of_inputs(dry_run_plan(op, cell))
    if size is None or _PEAK_OVER_INPUTS * size.input_bytes <= memory_budget():
        return None
    return f"not timed: {size.input_bytes / 1e9:.1f} GB of inputs are too much for this machine"


def _cut_down(op: Op, cell: Cell) -> dict[str, Any] | None:
    """The workload with small sizes, within the declared ranges."""
    params = dict(op.workloads[cell.index].params)
    for name, domain in op.params.items():
        if isinstance(domain, Size):
            small = max(domain.low, _SMALL_SIZE + -_SMALL_SIZE % domain.multiple_of)
            params[name] = min(params[name], small, domain.high)
    return params if holds(op.where, params) else None
