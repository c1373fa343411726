"""The first task of `bench`: no time is published for a wrong result."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

from kernelgauge.analyze.size import size_of_inputs
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op
from kernelgauge.model.options import Known, Size, holds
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
from kernelgauge.runner.bench.spot_check import SpotCheck, at_workload, on_small_cases
from kernelgauge.runner.bench.subjects import subjects_of
from kernelgauge.runner.process.memory import memory_budget

# Results, saved tensors, gradients and the copies that restore inputs come on top of the inputs.
_PEAK_OVER_INPUTS = 6
_SMALL_SIZE = 64  # a multiple of what matrix libraries ask for
# All inputs are restored for each run when there are baselines, so one may use them as scratch.
_SCRATCH = Known("a baseline may overwrite its inputs", Kind.INPUT_MODIFIED, None)

_on_small_cases = functools.cache(on_small_cases)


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
        spot = at_workload(small, cell.ref, cell.case(op), device, cap)
        note_known(cell, spot.known, emit)

    for finding in spot.findings[:1]:
        emit(cell.note(FINDING, f"not timed, as it is wrong: {finding.message}", finding.kind))
    for reason in spot.unchecked[:1]:
        emit(cell.note(UNCHECKED, f"not timed, as it could not be checked: {reason}", "result"))
    right = [KERNEL] if spot.returned and not spot.reasons else []
    if right and cell.index == 0 and (params := _cut_down(op, cell)) is not None:
        with contextlib.suppress(DeclarationError):  # the builder may refuse these sizes
            for cost in measure_accuracy(op, cell, params, device):
                emit(cost)
    if right and (device == "cuda" or not spot.launched):
        others = [name for name in subjects_of(op) if name != KERNEL]
        right += [name for name in others if _is_right(small, name, cell, settings, emit)]
    emit(Verified(cell, tuple(right), spot.launched))


def _lack_of_memory(op: Op, cell: Cell) -> str | None:
    """For a kernel that is to be timed on a CPU, at the workload's full size."""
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


def _is_right(
    small: SpotCheck, subject: str, cell: Cell, settings: BenchSettings, emit: Emit
) -> bool:
    """A baseline that is wrong, or cannot run here, says nothing against the op."""
    if subject == REFERENCE:
        return True
    emit(subject)
    op, device = small.ledger.op, settings.device
    kernel = subjects_of(op)[subject]
    rival = replace(op, name=f"{op.name}, {subject}", kernel=kernel, known=(_SCRATCH,), rejects=())
    spot = at_workload(small, cell.ref, cell.case(op), device, settings.memory_cap, rival)
    reasons = spot.reasons
    if spot.launched and device == "cpu":
        reasons.append("it launches Triton kernels, and there is no GPU")
    for reason in reasons[:1]:
        emit(cell.note(INFO, f"{subject} was not timed: {reason}", subject))
    return not reasons
