"""The first task of `bench`: no time is published for a wrong result."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from kernelgauge.model.errors import DeclarationError, is_out_of_memory, tells_of_no_memory
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op
from kernelgauge.model.options import Size, holds
from kernelgauge.reports.store.schema import KERNEL, REFERENCE
from kernelgauge.runner.bench.accuracy import measure_accuracy
from kernelgauge.runner.bench.costs import dry_run_plan
from kernelgauge.runner.bench.findings import note_known
from kernelgauge.runner.bench.memory import input_bytes, memory_budget
from kernelgauge.runner.bench.plan import ERROR, FINDING, INFO, UNCHECKED, Cell, Emit, Verified
from kernelgauge.runner.bench.spot_check import SpotCheck, spot_check
from kernelgauge.runner.bench.subjects import subjects_of

# Results, saved tensors, gradients and the copies that restore inputs come on top of the inputs.
_PEAK_OVER_INPUTS = 6
# The judge draws values on the host and runs its float64 oracle many times. Larger workloads are
# set beside the reference's result just before they are timed.
_MOST_JUDGED_IN_FULL = 16 << 20
_SMALL_SIZE = 64  # a multiple of what matrix libraries ask for


def _check_subject(
    op: Op, subject: str, dtype: torch.dtype, device: str, params: Mapping[str, Any] | None = None
) -> SpotCheck:
    if subject != KERNEL:
        kernel = subjects_of(op)[subject]
        op = replace(op, name=f"{op.name}, {subject}", kernel=kernel, known=(), rejects=())
    return spot_check(op, dtype, device, params)


_on_small_cases = functools.cache(_check_subject)


def _reasons(spot: SpotCheck) -> list[str]:
    return [*(finding.message for finding in spot.findings), *spot.unchecked]


def _at_workload(op: Op, subject: str, cell: Cell, device: str) -> SpotCheck | None:
    """None if there is not the memory to judge it."""
    try:
        spot = _check_subject(op, subject, cell.dtype, device, op.workloads[cell.index].params)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None
    finally:
        if device == "cuda":
            torch.cuda.empty_cache()
    return None if any(map(tells_of_no_memory, _reasons(spot))) else spot


def verify(op: Op, cell: Cell, device: str, emit: Emit) -> None:
    try:
        _verify(op, cell, device, emit)
    except DeclarationError as error:
        emit(cell.note(ERROR, str(error)))


def _verify(op: Op, cell: Cell, device: str, emit: Emit) -> None:
    spot = _on_small_cases(op, KERNEL, cell.dtype, device)
    note_known(cell, spot.known, emit)
    launched, in_full = spot.launched, False
    if (device == "cuda" or not launched) and spot.returned and not _reasons(spot):
        size = input_bytes(dry_run_plan(op, cell))
        if device == "cpu" and size is not None and _PEAK_OVER_INPUTS * size > memory_budget():
            message = f"not timed: {size / 1e9:.1f} GB of inputs are too much for this machine"
            return emit(cell.note(UNCHECKED, message, "memory"))
        modest = size is not None and size <= _MOST_JUDGED_IN_FULL
        if modest and (full := _at_workload(op, KERNEL, cell, device)) is not None:
            spot, launched, in_full = full, launched or full.launched, True
            note_known(cell, spot.known, emit)

    for finding in spot.findings[:1]:
        emit(cell.note(FINDING, f"not timed, as it is wrong: {finding.message}", finding.kind))
    for reason in spot.unchecked[:1]:
        emit(cell.note(UNCHECKED, f"not timed, as it could not be checked: {reason}", "result"))
    right = [KERNEL] if spot.returned and not _reasons(spot) else []
    if right and cell.index == 0 and (small := _cut_down(op, cell)) is not None:
        with contextlib.suppress(DeclarationError):  # the builder may refuse these sizes
            for cost in measure_accuracy(op, cell, small, device):
                emit(cost)
    if right and (device == "cuda" or not launched):
        others = [name for name in subjects_of(op) if name != KERNEL]
        right += [name for name in others if _is_right(op, name, cell, device, in_full, emit)]
    emit(Verified(cell, tuple(right), launched))


def _cut_down(op: Op, cell: Cell) -> dict[str, Any] | None:
    """The workload with small sizes, since a baseline may cover only the workload's options."""
    params = dict(op.workloads[cell.index].params)
    for name, domain in op.params.items():
        if isinstance(domain, Size):
            small = max(domain.low, _SMALL_SIZE + -_SMALL_SIZE % domain.multiple_of)
            params[name] = min(params[name], small)
    return params if holds(op.where, params) else None


def _is_right(op: Op, subject: str, cell: Cell, device: str, in_full: bool, emit: Emit) -> bool:
    """A baseline that is wrong, or cannot run here, says nothing against the op."""
    if subject == REFERENCE:
        return True
    emit(subject)
    spot = _at_workload(op, subject, cell, device) if in_full else None
    spot = spot or _check_subject(op, subject, cell.dtype, device, _cut_down(op, cell))
    # All inputs are restored for each run when there are baselines, so one may use them as scratch.
    findings = [one for one in spot.findings if one.kind != Kind.INPUT_MODIFIED]
    reasons = _reasons(replace(spot, findings=findings))
    if spot.launched and device == "cpu":
        reasons.append("it launches Triton kernels, and there is no GPU")
    for reason in reasons[:1]:
        emit(cell.note(INFO, f"{subject} was not timed: {reason}", subject))
    return not reasons
