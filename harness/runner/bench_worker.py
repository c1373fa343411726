"""What a worker process of `bench` does: one stage, for the cells of one op."""

import os
from dataclasses import dataclass
from enum import StrEnum

from kernelgauge.bridge.aot import TARGETS
from kernelgauge.model.errors import Unsupported, describe
from kernelgauge.model.op import Op, dtype_name
from kernelgauge.runner import bench_costs, bench_times, targets
from kernelgauge.runner.bench_memory import cap_memory, is_out_of_memory
from kernelgauge.runner.bench_plan import UNCHECKED, Cell, Emit, Settings
from kernelgauge.runner.bench_record import Card
from kernelgauge.runner.bench_verify import verify


class Stage(StrEnum):
    VERIFY = "checking"
    COSTS = "counting costs"
    COMPILE = "compiling"
    HOST = "timing the host"
    RUN = "timing"


@dataclass(frozen=True)
class Job:
    stage: Stage
    cells: tuple[tuple[Cell, tuple[str, ...]], ...]  # each with the subjects to time
    settings: Settings
    target: str = ""


@dataclass(frozen=True)
class Finished:
    cell: Cell
    failed: bool = False


def work(job: Job, emit: Emit) -> None:
    """An error that might have spoilt the process ends it, and `bench` starts another."""
    on_card = job.settings.device == "cuda" and job.stage in (Stage.VERIFY, Stage.RUN)
    if not on_card:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that costs are the same on any machine
    if job.target:
        targets.import_as_on(TARGETS[job.target].gpu)  # config lists are often chosen at import
    op = targets.load(job.cells[0][0].ref)
    if not on_card and job.stage != Stage.COMPILE:  # a starved compiler would blame the kernel
        cap_memory()
    for cell, subjects in job.cells:
        emit(f"workload {cell.index + 1} in {dtype_name(cell.dtype)}")
        try:
            _stage(job, op, cell, subjects, emit)
        except Exception as error:
            if not (is_out_of_memory(error) or isinstance(error, Unsupported)):
                raise
            why = str(error) if isinstance(error, Unsupported) else describe(error)
            why = "out of memory" if is_out_of_memory(error) else why
            emit(cell.note(UNCHECKED, f"stopped while {job.stage}: {why}", job.stage.name.lower()))
            emit(Finished(cell, failed=True))
        else:
            emit(Finished(cell))


def _stage(job: Job, op: Op, cell: Cell, subjects: tuple[str, ...], emit: Emit) -> None:
    device, rule = job.settings.device, job.settings.rule
    match job.stage:
        case Stage.VERIFY:
            verify(op, cell, device, emit)
        case Stage.COSTS:
            bench_costs.count_costs(op, cell, emit)
        case Stage.COMPILE:
            bench_costs.compile_for(op, cell, TARGETS[job.target], emit)
        case Stage.HOST:
            bench_times.time_host(op, cell, rule, emit)
        case Stage.RUN:
            time = bench_times.time_device if device == "cuda" else bench_times.time_wall
            time(op, cell, subjects, rule, emit)


def measure_card(_: None, emit: Emit) -> Card:
    clock = bench_times.cuda_clock()
    with clock.reading_state() as state:
        roofline = clock.roofline()
    return Card(clock.card, roofline, state)
