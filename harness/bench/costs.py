"""The tasks of `bench` that need no clock and no GPU: each takes one cell, in a worker."""

import dataclasses
from collections.abc import Iterable

from kernelgauge import bridge
from kernelgauge.bench.findings import note_findings
from kernelgauge.bench.plan import INFO, UNCHECKED, Cell, Emit, Verified
from kernelgauge.bridge.triton import child
from kernelgauge.measure.costs.compiles import count_compiles
from kernelgauge.measure.costs.host import measure_host
from kernelgauge.measure.costs.plan import DryRunPlan, Figure
from kernelgauge.measure.costs.profiled import measure_execution
from kernelgauge.measure.costs.resources import fit_target
from kernelgauge.measure.costs.traffic import measure_traffic
from kernelgauge.measure.timing.clock import thread_timer
from kernelgauge.model.errors import KernelFault, Unsupported, finding_of
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op
from kernelgauge.reports.store.schema import Cost, LimitRecord
from kernelgauge.trial.workloads.size_limits import size_limits


def dry_run_plan(op: Op, cell: Cell) -> DryRunPlan:
    return DryRunPlan(op, op.workloads[cell.index].params, cell.dtype, op.default_gpu)


def _publish(cell: Cell, figures: Iterable[Figure], emit: Emit) -> None:
    for figure in figures:
        emit(Cost(**cell.place(), **dataclasses.asdict(figure)))


def _found_faulty(op: Op, cell: Cell, findings: Iterable[Finding], emit: Emit) -> None:
    """Report a fault at the workload's size. The cell is not timed, even if the fault is known."""
    note_findings(op, cell, findings, emit)
    emit(Verified(cell, subjects=(), launched=True))


def count_costs(op: Op, cell: Cell, emit: Emit) -> None:
    plan = dry_run_plan(op, cell)
    try:
        traffic = plan.guessing(measure_traffic)
    except KernelFault as fault:
        return _found_faulty(op, cell, [finding_of(fault)], emit)
    except bridge.COMPILE_ERRORS as error:
        message = f"a kernel does not compile: {child.describe(error)}"
        return _found_faulty(op, cell, [Finding(Kind.COMPILE, message)], emit)
    except Unsupported as reason:
        return emit(cell.note(UNCHECKED, f"no costs, as the dry run stopped: {reason}", "costs"))

    _publish(cell, traffic.figures, emit)
    if traffic.faults:
        _found_faulty(op, cell, map(finding_of, traffic.faults), emit)
    for sentence in traffic.unchecked:
        emit(cell.note(UNCHECKED, sentence, "costs"))
    if not traffic.launched:
        message = "a repeated call launches no kernel: a fallback, or a cached output"
        emit(cell.note(INFO, message, "no_launch"))
    if traffic.guessed:
        message = "the wrapper reads values, so the costs are estimates made with stand-ins"
        emit(cell.note(INFO, message, "estimate"))
    for figure in traffic.figures:
        if figure.metric == "flops" and figure.detail:
            emit(cell.note(INFO, f"{figure.phase} bytes and FLOPs are {figure.detail}", "rough"))
    if cell.swept:
        _publish(cell, plan.guessing(count_compiles), emit)
        timer = thread_timer() if cell.index == 0 else None  # that sweep sets its own sizes
        figures = plan.guessing(lambda plan: measure_host(plan, timer))
        _publish(cell, figures, emit)
        for figure in figures:
            if figure.metric == "host_growth" and figure.value > 1:
                message = f"host work in the {figure.phase} pass is {figure.detail}"
                emit(cell.note(INFO, message, "host_growth"))
        _publish_limits(op, cell, emit)


def _publish_limits(op: Op, cell: Cell, emit: Emit) -> None:
    """Record the op's size limits for `compare`. Only `check` decides whether one is too low."""
    workload = dataclasses.replace(op.workloads[cell.index], dtypes=(cell.dtype,))
    alone = dataclasses.replace(op, workloads=(workload,), dtypes=(cell.dtype,))
    for limit in size_limits(alone, None, cell.dtype, op.default_gpu).limits:
        emit(LimitRecord(op=cell.ref.label, **limit.as_json()))


def compile_for(op: Op, cell: Cell, arch: str, emit: Emit) -> None:
    def on_compile(name: str) -> None:
        emit(f"{name} for {arch}")

    plan = dry_run_plan(op, cell)
    fit = fit_target(plan, arch, on_compile)
    _publish(cell, fit.figures, emit)
    note_findings(op, cell, fit.findings, emit, arch=arch)
    for remark in fit.remarks:
        emit(cell.note(INFO, remark, "compiled"))
    if fit.unchecked:
        emit(cell.note(UNCHECKED, fit.unchecked, arch))
    elif not fit.problems:
        try:
            figures = plan.guessing(lambda guessed: measure_execution(guessed, arch, on_compile))
        except (Unsupported, KernelFault, *bridge.COMPILE_ERRORS) as reason:
            message = f"no fill, pipeline or instructions for {arch}: {reason}"
            emit(cell.note(UNCHECKED, message, arch))
        else:
            _publish(cell, figures, emit)
