"""The first task of `bench`: no time is published for a wrong result."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

from kernelgauge.analyze.size import size_of_inputs
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op
from kernelgauge.model.options import Size, holds
from kernelgauge.reports.store.schema import KERNEL, REFERENCE
from kernelgauge.runner.bench.accuracy import measure_accuracy
from kernelgauge.runner.bench.costs import dry_run_plan
from kernelgauge.runner.bench.findings import note_known
from kernelgauge.runner.bench.plan import (
    ERROR,
    FINDING,
    INFO,
    UNCHECKED,
    BenchSettings,
    Cell,
    Emit,
    Verified,
)
from kernelgauge.runner.bench.spot_check import SpotCheck, at_full_size, spot_check
from kernelgauge.runner.bench.subjects import subjects_of
from kernelgauge.runner.process.memory import memory_budget
from kernelgauge.runner.trial.full_size import NotJudged

# Results, saved tensors, gradients and the copies that restore inputs come on top of the inputs.
_PEAK_OVER_INPUTS = 6
_SMALL_SIZE = 64  # a multiple of what matrix libraries ask for
NOT_JUDGED = "small_cases"  # the kind of the note that says so


_on_small_cases = functools.cache(spot_check)


def _reasons(spot: SpotCheck) -> list[str]:
    return [*(finding.message for finding in spot.findings), *spot.unchecked]


def verify(op: Op, cell: Cell, settings: BenchSettings, emit: Emit) -> None:
    try:
        _verify(op, cell, settings, emit)
    except DeclarationError as error:
        emit(cell.note(ERROR, str(error)))


def _verify(op: Op, cell: Cell, settings: BenchSettings, emit: Emit) -> None:
    device = settings.device
    spot = _on_small_cases(op, cell.dtype, device)
    note_known(cell, spot.known, emit)
    launched, in_full = spot.launched, False
    if (device == "cuda" or not launched) and spot.returned and not _reasons(spot):
        size = size_of_inputs(dry_run_plan(op, cell)) if device == "cpu" else None
        if size is not None and _PEAK_OVER_INPUTS * size.input_bytes > memory_budget():
            gigabytes = size.input_bytes / 1e9
            message = f"not timed: {gigabytes:.1f} GB of inputs are too much for this machine"
            return emit(cell.note(UNCHECKED, message, "memory"))
        full = at_full_size(op, cell.case(op), device, settings.memory_cap)
        if isinstance(full, NotJudged):
            message = f"only small cases were judged, and not this workload: {full.reason}"
            emit(cell.note(INFO, message, NOT_JUDGED))
        else:
            spot, launched, in_full = full, launched or full.launched, True
            note_known(cell, spot.known, emit)

    for finding in spot.findings[:1]:
        emit(cell.note(FINDING, f"not timed, as it is wrong: {finding.message}", finding.kind))
    for reason in spot.unchecked[:1]:
        emit(cell.note(UNCHECKED, f"not timed, as it could not be checked: {reason}", "result"))
    right = [KERNEL] if spot.returned and not _reasons(spot) else []
    if right and cell.index == 0 and (small := _cut_down(op, cell, in_range=True)) is not None:
        with contextlib.suppress(DeclarationError):  # the builder may refuse these sizes
            for cost in measure_accuracy(op, cell, small, device):
                emit(cost)
    if right and (device == "cuda" or not launched):
        others = [name for name in subjects_of(op) if name != KERNEL]
        right += [name for name in others if _is_right(op, name, cell, settings, in_full, emit)]
    emit(Verified(cell, tuple(right), launched))


def _cut_down(op: Op, cell: Cell, in_range: bool = False) -> dict[str, Any] | None:
    """The workload with small sizes, since a baseline may cover only the workload's options.

    `in_range` keeps to the declared ranges too, since a product of many small sizes is large.
    """
    params = dict(op.workloads[cell.index].params)
    for name, domain in op.params.items():
        if isinstance(domain, Size):
            small = max(domain.low, _SMALL_SIZE + -_SMALL_SIZE % domain.multiple_of)
            params[name] = min(params[name], small, domain.high if in_range else small)
    return params if holds(op.where, params) else None


def _is_right(
    op: Op, subject: str, cell: Cell, settings: BenchSettings, in_full: bool, emit: Emit
) -> bool:
    """A baseline that is wrong, or cannot run here, says nothing against the op."""
    if subject == REFERENCE:
        return True
    emit(subject)
    kernel, device = subjects_of(op)[subject], settings.device
    rival = replace(op, name=f"{op.name}, {subject}", kernel=kernel, known=(), rejects=())
    spot = at_full_size(rival, cell.case(op), device, settings.memory_cap) if in_full else None
    if not isinstance(spot, SpotCheck):
        spot = spot_check(rival, cell.dtype, device, _cut_down(op, cell))
    # All inputs are restored for each run when there are baselines, so one may use them as scratch.
    findings = [one for one in spot.findings if one.kind != Kind.INPUT_MODIFIED]
    reasons = _reasons(replace(spot, findings=findings))
    if spot.launched and device == "cpu":
        reasons.append("it launches Triton kernels, and there is no GPU")
    for reason in reasons[:1]:
        emit(cell.note(INFO, f"{subject} was not timed: {reason}", subject))
    return not reasons
