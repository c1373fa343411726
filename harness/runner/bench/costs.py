"""The stages of `bench` that need no clock and no GPU: each takes one cell, in a worker."""

import dataclasses
from collections.abc import Iterable

from kernelgauge import bridge
from kernelgauge.analyze.compiles import count_compiles
from kernelgauge.analyze.host import measure_host
from kernelgauge.analyze.plan import DryRunPlan, Figure
from kernelgauge.analyze.resources import measure_resources
from kernelgauge.analyze.traffic import measure_traffic
from kernelgauge.bridge.triton import aot
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op
from kernelgauge.reports.store.schema import Cost
from kernelgauge.runner.bench.plan import FINDING, INFO, UNCHECKED, Cell, Emit
from kernelgauge.timing.clock import thread_timer


def dry_run_plan(op: Op, cell: Cell) -> DryRunPlan:
    return DryRunPlan(op, op.workloads[cell.index].params, cell.dtype)


def _publish(cell: Cell, figures: Iterable[Figure], emit: Emit) -> None:
    for figure in figures:
        emit(Cost(**cell.place(), **dataclasses.asdict(figure)))


def count_costs(op: Op, cell: Cell, emit: Emit) -> None:
    plan = dry_run_plan(op, cell)
    try:
        traffic = plan.guessing(measure_traffic)
    except KernelFault as fault:
        return emit(cell.note(FINDING, str(fault), fault.kind))
    except bridge.COMPILE_ERRORS as error:
        message = f"a kernel does not compile: {aot.describe(error)}"
        return emit(cell.note(FINDING, message, Kind.COMPILE))
    except Unsupported as reason:
        return emit(cell.note(UNCHECKED, f"no costs, as the dry run stopped: {reason}", "costs"))

    _publish(cell, traffic.figures, emit)
    for found in traffic.faults:
        emit(cell.note(FINDING, str(found), found.kind))
    for sentence in traffic.unchecked:
        emit(cell.note(UNCHECKED, sentence, "costs"))
    if not traffic.launched:
        message = "a repeated call launches no Triton kernel: a fallback, or a cached output"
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


def compile_for(op: Op, cell: Cell, arch: str, emit: Emit) -> None:
    def measure(plan: DryRunPlan) -> None:
        fit = measure_resources(plan, arch, lambda name: emit(f"{name} for {arch}"))
        _publish(cell, fit.figures, emit)
        for kernel, problem in fit.problems.items():
            emit(cell.note(FINDING, problem, f"{Kind.COMPILE} {kernel} {arch}"))

    try:
        dry_run_plan(op, cell).guessing(measure)
    except bridge.COMPILE_ERRORS as error:  # the wrapper compiled it, to choose its launch
        message = f"on {arch}, a kernel does not compile: {aot.describe(error)}"
        emit(cell.note(FINDING, message, f"{Kind.COMPILE} {arch}"))
    except (Unsupported, KernelFault) as reason:
        emit(cell.note(UNCHECKED, f"not compiled for {arch}: {reason}", arch))
