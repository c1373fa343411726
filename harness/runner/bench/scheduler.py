"""Benchmark ops: check that they are right, count their costs, then time them.

Each task of each op has a worker process of its own, which reports cell by cell. So a crash, a
hang or a lack of memory costs one workload in one dtype, and the rest goes on.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.errors import UsageError
from kernelgauge.model.gpus import TARGETS, targets_of
from kernelgauge.model.op import Op, OpRef
from kernelgauge.model.status import Status
from kernelgauge.reports.store.schema import KERNEL, Cost, Note, Run
from kernelgauge.runner.bench.findings import note_findings
from kernelgauge.runner.bench.plan import (
    ERROR,
    FINDING,
    INFO,
    UNCHECKED,
    BenchSettings,
    Cell,
    Sampled,
    Verified,
    cells_of,
)
from kernelgauge.runner.bench.record import Card, empty_run, timings_of
from kernelgauge.runner.bench.worker import BenchJob, Finished, Task, measure_card, work
from kernelgauge.runner.process.isolation import Lost
from kernelgauge.runner.process.modules import BrokenModule, load
from kernelgauge.runner.process.pool import Restarted, RunJobs, Start, run_jobs

OnProgress = Callable[[float, str], None]  # the share that is done, and what is going on

NOT_MEASURED = "not_measured"
SKIPPED = "skipped"
INTERRUPTED = "interrupted"

# Beyond the limit on one compilation, which is the longest that a healthy worker is silent.
_STALL_S = 400.0
_CPU_RUN_STALL_S = 90.0
# Where the progress bar stands as each step ends.
_MILESTONES = {"cpu": (0.1, 0.85, 0.95, 1.0), "cuda": (0.25, 0.5, 0.55, 1.0)}


def plan_op(ref: OpRef, op: Op, settings: BenchSettings) -> tuple[list[Cell], Note | None]:
    """The cells to measure, or a note that says why there are none."""
    if op.devices is not None and settings.device not in op.devices:
        kind, message = SKIPPED, f"skipped: it is declared for {', '.join(op.devices)} only"
    elif not op.workloads:
        kind, message = NOT_MEASURED, "not measured: it declares no `workloads`"
    elif cells := cells_of(ref, op, settings):
        return cells, None
    else:
        kind, message = NOT_MEASURED, "not measured: the filters leave none of its workloads"
    return [], Note(level=INFO, message=message, kind=kind, op=ref.label)


def _plan(refs: Sequence[OpRef], settings: BenchSettings) -> tuple[list[Cell], list[Note]]:
    cells: list[Cell] = []
    notes: list[Note] = []
    for ref in refs:
        found, reason = plan_op(ref, load(ref), settings)
        cells += found
        notes += [reason] if reason else []
    return cells, notes


class _Bench:
    def __init__(self, settings: BenchSettings, on_progress: OnProgress, run: RunJobs) -> None:
        self._run_jobs = run
        self.settings, self._on_progress = settings, on_progress
        self.notes: list[Note] = []
        self.costs: list[Cost] = []
        self.sampled: list[Sampled] = []
        self.card: Card | None = None
        self._verdicts: dict[Cell, Verified] = {}
        self._failed: set[tuple[Task, Cell]] = set()
        self._milestones = [0.0, *_MILESTONES[settings.device]]

    def measure(self, cells: Sequence[Cell]) -> None:
        settings, on_gpu = self.settings, self.settings.device == "cuda"
        self._step(self._jobs(Task.VERIFY, cells), workers=settings.checkers or settings.jobs)

        verdicts = [self._verdicts[cell] for cell in cells if cell in self._verdicts]
        triton = [verdict.cell for verdict in verdicts if verdict.launched]
        jobs = self._jobs(Task.COSTS, triton)
        for target in TARGETS:
            meant = [cell for cell in triton if target in targets_of(cell.gpus, settings.targets)]
            jobs += [replace(job, target=target) for job in self._jobs(Task.COMPILE, meant)]
        self._step(jobs, workers=settings.jobs)

        # The dry run may have found a fault that only this size shows.
        right = [self._verdicts[one.cell] for one in verdicts if self._verdicts[one.cell].subjects]
        dry_run = {(c.op, c.workload, c.dtype) for c in self.costs if not c.target}
        hosts = [v.cell for v in right if v.cell.key in dry_run]
        self._step(self._jobs(Task.HOST, hosts) * settings.processes, workers=settings.jobs)

        runnable = [verdict.cell for verdict in right if on_gpu or not verdict.launched]
        if on_gpu and runnable:
            self._measure_card()
        # Round by round, so that a slow minute falls on one process of many series.
        self._step(self._jobs(Task.RUN, runnable) * settings.processes, workers=1)

    def _measure_card(self) -> None:
        for _, card in self._run_jobs(measure_card, [None], start=Start.FRESH, gpus=1, alone=True):
            if isinstance(card, Lost):
                raise UsageError(f"the card's roofline could not be measured: {card.message}")
            self.card = card
            self.settings = replace(self.settings, card=card.name)

    def _jobs(self, task: Task, cells: Iterable[Cell]) -> list[BenchJob]:
        by_op: dict[str, list[tuple[Cell, tuple[str, ...]]]] = {}
        for cell in cells:
            subjects = self._verdicts[cell].subjects if task == Task.RUN else (KERNEL,)
            by_op.setdefault(cell.ref.label, []).append((cell, subjects))
        return [BenchJob(task, tuple(found), self.settings) for found in by_op.values()]

    def _step(self, jobs: list[BenchJob], workers: int) -> None:
        start, end = self._milestones.pop(0), self._milestones[0]
        total, done = sum(len(job.cells) for job in jobs), 0
        finished: Counter[int] = Counter()  # cells, by the job's id
        results: defaultdict[int, list[Cost | Sampled]] = defaultdict(list)

        def receive(job: BenchJob, message: object) -> None:
            nonlocal done
            doing = f"{job.task} {job.cells[0][0].ref.label}"
            match message:
                case Note():
                    self.notes.append(message)
                case Cost():
                    self.costs.append(message)
                    results[id(job)].append(message)
                case Sampled():
                    self.sampled.append(message)
                    results[id(job)].append(message)
                case Restarted():
                    done -= finished.pop(id(job), 0)
                    repeated = set(map(id, results.pop(id(job), [])))
                    self.costs = [one for one in self.costs if id(one) not in repeated]
                    self.sampled = [one for one in self.sampled if id(one) not in repeated]
                case Verified():
                    self._verdicts[message.cell] = message
                case Finished(cell, failed):
                    done, finished[id(job)] = done + 1, finished[id(job)] + 1
                    self._failed |= {(job.task, cell)} if failed else set()
                case _:
                    self._on_progress(start + (end - start) * done / total, f"{doing}: {message}")

        while jobs:
            task, on_gpu = jobs[0].task, self.settings.device == "cuda"
            batch, jobs = [replace(job) for job in jobs], []  # copies, each with its own id
            finished.clear()
            results.clear()
            # A fork shares its parent's hash seed and memory layout, and may not use CUDA.
            fresh = task == Task.RUN or (task == Task.VERIFY and on_gpu)
            for job, result in self._run_jobs(
                work,
                batch,
                workers=workers,
                gpus=int(on_gpu and fresh),
                alone=task == Task.RUN,
                stall_s=_CPU_RUN_STALL_S if task == Task.RUN and not on_gpu else _STALL_S,
                start=Start.FRESH if fresh else Start.SERVER,
                on_progress=receive,
                wanted=functools.partial(self._is_wanted, later=jobs),
            ):
                if isinstance(result, Lost):
                    first, *rest = job.cells[min(finished[id(job)], len(job.cells) - 1) :]
                    jobs += self._after_loss(replace(job, cells=(first,)), result)
                    jobs += [replace(job, cells=tuple(rest))] if rest else []

    def _is_wanted(self, job: BenchJob, later: list[BenchJob]) -> bool:
        """A cell whose timing failed is not tried in another process; its job's others wait."""
        if job.task not in (Task.HOST, Task.RUN):
            return True
        cells = tuple(one for one in job.cells if (job.task, one[0]) not in self._failed)
        if cells and cells != job.cells:
            later.append(replace(job, cells=cells))
        return cells == job.cells

    def _after_loss(self, job: BenchJob, lost: Lost) -> list[BenchJob]:
        """Note that the job's one cell failed, or return another way to try it."""
        settings, cell = job.settings, job.cells[0][0]
        if job.task == Task.RUN and settings.device == "cuda" and settings.rule.graphs:
            # A capture that fails can spoil the process, through no fault of the kernel's.
            rule = replace(settings.rule, graphs=False)
            return [replace(job, settings=replace(settings, rule=rule))]
        if job.task == Task.RUN and (rivals := [n for n in job.cells[0][1] if n != KERNEL]):
            for name in rivals:
                message = f"{name} was left out after a process that timed it ended: {lost.message}"
                self.notes.append(cell.note(INFO, message, name))
            return [replace(job, cells=((cell, (KERNEL,)),))]
        self._failed.add((job.task, cell))
        is_in_a_kernel = lost.key is not None and not lost.out_of_memory
        if job.task == Task.VERIFY and is_in_a_kernel:  # and it was not met again
            note_findings(load(cell.ref), cell, [lost.finding], self.notes.append)
            return []
        task = f"{job.task} for {job.target}" if job.target else job.task
        message = f"stopped while {task}: {lost.message}"
        self.notes.append(cell.note(UNCHECKED, message, lost.kind))
        return []


def bench(
    refs: Sequence[OpRef],
    settings: BenchSettings,
    on_progress: OnProgress = lambda done, doing: None,
    broken: Sequence[BrokenModule] = (),
    fleet: RunJobs | None = None,
) -> Run:
    """After Ctrl-C, the run holds what was measured so far, and a note that says so."""
    cells, notes = _plan(refs, settings)
    notes += [Note(level=ERROR, message=one.message, kind="import", op=one.label) for one in broken]
    return bench_cells(cells, settings, on_progress, notes, fleet)


def bench_cells(
    cells: Sequence[Cell],
    settings: BenchSettings,
    on_progress: OnProgress = lambda done, doing: None,
    notes: Sequence[Note] = (),
    fleet: RunJobs | None = None,
) -> Run:
    state = _Bench(settings, on_progress, fleet or run_jobs)
    try:
        state.measure(cells)
    except KeyboardInterrupt:
        state.notes.append(Note(level=UNCHECKED, message="interrupted", kind=INTERRUPTED))
    timings, remarks = timings_of(state.sampled, state.costs, state.card)
    order = {cell.key: at for at, cell in enumerate(cells)}

    def position(record: Cost | Note) -> int:
        return order.get((record.op, record.workload, record.dtype), -1)

    return replace(
        empty_run(state.card, [cell.ref.file for cell in cells]),
        timings=tuple(sorted(timings, key=lambda one: order[one.op, one.workload, one.dtype])),
        costs=tuple(sorted(state.costs, key=lambda cost: (position(cost), cost.target))),
        notes=tuple(sorted(dict.fromkeys([*notes, *state.notes, *remarks]), key=position)),
    )


def exit_code(run: Run, *, needs_figures: bool = True) -> ExitCode:
    """With `needs_figures`, a run is unchecked if no op gave it anything to measure."""
    if any(note.kind == INTERRUPTED for note in run.notes):
        return ExitCode.INTERRUPTED
    levels = {note.level for note in run.notes}
    idle = not (run.timings or run.costs) and any(note.kind == NOT_MEASURED for note in run.notes)
    unchecked = UNCHECKED in levels or (idle and needs_figures)
    return Status.of(error=ERROR in levels, failed=FINDING in levels, unchecked=unchecked).exit_code
