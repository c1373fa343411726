"""What a worker process of `bench` does: one task, for the cells of one op."""

from dataclasses import dataclass, replace
from enum import StrEnum

from kernelgauge.bench import costs, times
from kernelgauge.bench.card import card_alone, cuda_clock
from kernelgauge.bench.plan import INFO, UNCHECKED, BenchSettings, Cell, Emit, Verified
from kernelgauge.bench.record import Card
from kernelgauge.bench.verify import verify
from kernelgauge.bridge.torch.dispatch.tracing import without_recompile_limit
from kernelgauge.model.errors import Unsupported, describe, is_out_of_memory
from kernelgauge.model.gpus import default_among, targets_of
from kernelgauge.model.op import Op, dtype_name
from kernelgauge.workers import modules
from kernelgauge.workers.devices import arch_of, hide_cards
from kernelgauge.workers.memory import cap_memory


class Task(StrEnum):
    VERIFY = "checking"
    COSTS = "counting costs"
    COMPILE = "compiling"
    HOST = "timing the host"
    RUN = "timing"


@dataclass(frozen=True)
class BenchJob:
    task: Task
    cells: tuple[Verified, ...]  # each with what is known of it so far
    settings: BenchSettings
    target: str = ""


@dataclass(frozen=True)
class Finished:
    cell: Cell
    failed: bool = False


def work(job: BenchJob, emit: Emit) -> None:
    """Run the job's task on each cell. After an unexpected error, `bench` starts a new worker."""
    on_card = job.settings.device == "cuda" and job.task in (Task.VERIFY, Task.RUN)
    if not on_card:
        hide_cards()  # so that costs are the same on any machine
    first = job.cells[0].cell
    if job.target:  # config lists are often chosen at import
        modules.import_as_on(targets_of(first.gpus, [job.target])[job.target])
    elif first.gpus:
        modules.import_as_on(default_among(first.gpus))
    op = replace(modules.load(first.ref), gpus=first.gpus)
    if on_card and op.gpus and arch_of("cuda") not in targets_of(op.gpus):
        for verdict in job.cells:
            emit(verdict.cell.note(INFO, f"skipped: it is for {' or '.join(op.gpus)} only"))
            emit(Finished(verdict.cell))
        return
    if not on_card and job.task != Task.COMPILE:  # a cap could cause false compile errors
        cap_memory()
    for verdict in job.cells:
        cell = verdict.cell
        emit(f"workload {cell.index + 1} in {dtype_name(cell.dtype)}")
        try:
            _run_task(job, op, verdict, emit)
        except Exception as error:
            if not (is_out_of_memory(error) or isinstance(error, Unsupported)):
                raise
            why = str(error) if isinstance(error, Unsupported) else describe(error)
            why = "out of memory" if is_out_of_memory(error) else why
            emit(cell.note(UNCHECKED, f"stopped while {job.task}: {why}", job.task.name.lower()))
            emit(Finished(cell, failed=True))
        else:
            emit(Finished(cell))


@without_recompile_limit()
def _run_task(job: BenchJob, op: Op, verdict: Verified, emit: Emit) -> None:
    cell, device, rule = verdict.cell, job.settings.device, job.settings.rule
    match job.task:
        case Task.VERIFY:
            verify(op, cell, job.settings, emit)
        case Task.COSTS:
            costs.count_costs(op, cell, emit)
        case Task.COMPILE:
            costs.compile_for(op, cell, job.target, emit)
        case Task.HOST:
            times.time_host(op, cell, rule, emit)
        case Task.RUN if device == "cuda":
            times.time_device(op, verdict, job.settings, emit)
        case Task.RUN:
            times.time_wall(op, cell, verdict.subjects, rule, emit)


def measure_card(_: None, emit: Emit) -> Card:
    with card_alone(emit) as turn:
        clock = cuda_clock()
        with clock.reading_state() as state:
            roofline = clock.roofline()
    # Ceilings that were measured too low would make honest times look impossible.
    return Card(clock.card, None if turn.was_shared else roofline, state)
