"""Benchmark ops: check that they are right, count their costs, then time them.

Each task of each op has a worker process of its own, which reports cell by cell. So a crash, a
hang or a lack of memory costs one workload in one dtype, and the rest goes on.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from kernelgauge.bench.card import SHARED_CARD
from kernelgauge.bench.plan import (
    ERROR,
    FINDING,
    INFO,
    UNCHECKED,
    BenchSettings,
    Cell,
    Reviewed,
    Sampled,
    Verified,
)
from kernelgauge.bench.planning import NOT_MEASURED, notes_of_loss, plan
from kernelgauge.bench.record import Card, empty_run, timings_of
from kernelgauge.bench.worker import BenchJob, Finished, Task, measure_card, work
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.errors import UsageError
from kernelgauge.model.gpus import GPUS, TARGETS, targets_of
from kernelgauge.model.op import OpRef
from kernelgauge.model.status import Status
from kernelgauge.reports.store.schema import KERNEL, Cost, LimitRecord, Note, Run
from kernelgauge.workers.isolation import Lost
from kernelgauge.workers.modules import BrokenModule
from kernelgauge.workers.pool import Restarted, RunJobs, Start, run_jobs

OnProgress = Callable[[float, str], None]  # the share that is done, and what is going on

INTERRUPTED = "interrupted"

# A healthy worker is silent for at most one compilation. This is longer than that one's timeout.
_STALL_S = 400.0
_CPU_RUN_STALL_S = 90.0
# Where the progress bar stands as each step ends.
_MILESTONES = {"cpu": (0.1, 0.85, 0.95, 1.0), "cuda": (0.25, 0.5, 0.55, 1.0)}


class _Bench:
    def __init__(self, settings: BenchSettings, on_progress: OnProgress, run: RunJobs) -> None:
        self._run_jobs = run
        self.settings, self._on_progress = settings, on_progress
        self.notes: list[Note] = []
        self.costs: list[Cost] = []
        self.limits: dict[tuple[object, ...], LimitRecord] = {}
        self.sampled: list[Sampled] = []
        self.card: Card | None = None
        self._verdicts: dict[Cell, Verified] = {}
        self._failed: set[tuple[Task, Cell]] = set()
        self._milestones = [0.0, *_MILESTONES[settings.device]]

    def measure(self, cells: Sequence[Cell]) -> None:
        settings, on_gpu = self.settings, self.settings.device == "cuda"
        self._step(self._jobs(Task.VERIFY, cells), workers=settings.checkers or settings.jobs)

        verdicts = [self._verdicts[cell] for cell in cells if cell in self._verdicts]
        launching = [verdict for verdict in verdicts if verdict.launched]
        jobs = self._jobs(Task.COSTS, [verdict.cell for verdict in launching])
        for target in TARGETS:
            meant = [verdict.cell for verdict in launching if self._is_for(verdict, target)]
            jobs += [replace(job, target=target) for job in self._jobs(Task.COMPILE, meant)]
        self._step(jobs, workers=settings.jobs)

        # The dry run may have found a fault that only this size shows.
        verdicts = [self._verdicts[verdict.cell] for verdict in verdicts]
        right = [verdict for verdict in verdicts if verdict.subjects]
        dry_run = {(c.op, c.workload, c.dtype) for c in self.costs if not c.target}
        hosts = [v.cell for v in right if v.cell.key in dry_run]
        self._step(self._jobs(Task.HOST, hosts) * settings.processes, workers=settings.jobs)

        runnable = [verdict.cell for verdict in right if on_gpu or not verdict.launched]
        if on_gpu and runnable:
            self._measure_card()
        # The ops take turns, so a slow minute hits one process of many series and not all of one.
        self._step(self._jobs(Task.RUN, runnable) * settings.processes, workers=1)

    def _is_for(self, verdict: Verified, target: str) -> bool:
        """Whether the cell is to be compiled for the target. If it cannot be, a note says so."""
        if target not in targets_of(verdict.cell.gpus, self.settings.targets):
            return False
        if verdict.needs_nvidia and GPUS[TARGETS[target]].is_amd:
            message = f"not compiled for {target}, as it launches CUDA C++"
            self.notes.append(verdict.cell.note(INFO, message, "compiled"))
            return False
        return True

    @property
    def published(self) -> list[Sampled]:
        """The samples, less those of a subject that a timing process has refused."""
        return [item for item in self.sampled if item.subject in self._verdicts[item.cell].subjects]

    def _measure_card(self) -> None:
        def show(_: None, doing: object) -> None:
            self._on_progress(self._milestones[0], f"measuring the roofline: {doing}")

        options = {"start": Start.FRESH, "gpus": 1, "alone": True, "on_progress": show}
        for _, card in self._run_jobs(measure_card, [None], **options):
            if isinstance(card, Lost):
                raise UsageError(f"the card's roofline could not be measured: {card.message}")
            self.card = card
            self.settings = replace(self.settings, card=card.name)
            if card.roofline is None:
                message = f"the roofline is not known, as {SHARED_CARD}"
                self.notes.append(Note(level=INFO, message=message, kind="roofline"))

    def _jobs(self, task: Task, cells: Iterable[Cell]) -> list[BenchJob]:
        by_op: dict[str, list[Verified]] = {}
        for cell in cells:
            verdict = self._verdicts.get(cell, Verified(cell, subjects=(), launched=False))
            by_op.setdefault(cell.ref.label, []).append(verdict)
        return [BenchJob(task, tuple(found), self.settings) for found in by_op.values()]

    def _review(self, review: Reviewed) -> None:
        verdict = self._verdicts[review.cell]
        if review.approval is not None:
            approvals = {**verdict.approvals, review.subject: review.approval}
            verdict = replace(verdict, approvals=approvals)
        else:
            others = tuple(name for name in verdict.subjects if name != review.subject)
            verdict = replace(verdict, subjects=() if review.subject == KERNEL else others)
        self._verdicts[review.cell] = verdict

    def _step(self, jobs: list[BenchJob], workers: int) -> None:
        start, end = self._milestones.pop(0), self._milestones[0]
        total, done = sum(len(job.cells) for job in jobs), 0
        finished: Counter[int] = Counter()  # cells, by the job's id
        results: defaultdict[int, list[Cost | Sampled]] = defaultdict(list)

        def receive(job: BenchJob, message: object) -> None:
            nonlocal done
            doing = f"{job.task} {job.cells[0].cell.ref.label}"
            match message:
                case Note():
                    self.notes.append(message)
                case Cost():
                    self.costs.append(message)
                    results[id(job)].append(message)
                case LimitRecord():
                    self.limits[message.key] = message
                case Sampled():
                    self.sampled.append(message)
                    results[id(job)].append(message)
                case Restarted():
                    done -= finished.pop(id(job), 0)
                    repeated = set(map(id, results.pop(id(job), [])))
                    self.costs = [cost for cost in self.costs if id(cost) not in repeated]
                    self.sampled = [item for item in self.sampled if id(item) not in repeated]
                case Verified():
                    self._verdicts[message.cell] = message
                case Reviewed():
                    self._review(message)
                case Finished(cell, failed):
                    done += 1
                    finished[id(job)] += 1
                    if failed:
                        self._failed.add((job.task, cell))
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
                    if rest:
                        jobs.append(replace(job, cells=tuple(rest)))

    def _is_wanted(self, job: BenchJob, later: list[BenchJob]) -> bool:
        """Whether the job should run as planned. If it is out of date, a new one goes on `later`.

        A cell whose timing failed is not tried again, and no config is judged twice.
        """
        if job.task not in (Task.HOST, Task.RUN):
            return True
        cells = []
        for planned in job.cells:
            latest = self._verdicts[planned.cell]
            subjects = tuple(name for name in planned.subjects if name in latest.subjects)
            if subjects and (job.task, planned.cell) not in self._failed:
                cells.append(replace(latest, subjects=subjects))
        if cells and tuple(cells) != job.cells:
            later.append(replace(job, cells=tuple(cells)))
        return tuple(cells) == job.cells

    def _after_loss(self, job: BenchJob, lost: Lost) -> list[BenchJob]:
        """Note that the job's one cell failed, or return another way to try it."""
        settings, [verdict] = job.settings, job.cells
        cell = verdict.cell
        if job.task == Task.RUN and settings.device == "cuda" and settings.rule.graphs:
            # A capture that fails can spoil the process, through no fault of the kernel's.
            rule = replace(settings.rule, graphs=False)
            return [replace(job, settings=replace(settings, rule=rule))]
        if job.task == Task.RUN and (rivals := [n for n in verdict.subjects if n != KERNEL]):
            for name in rivals:
                message = f"{name} was left out after a process that timed it ended: {lost.message}"
                self.notes.append(cell.note(INFO, message, name))
            return [replace(job, cells=(replace(verdict, subjects=(KERNEL,)),))]
        self._failed.add((job.task, cell))
        is_in_a_kernel = lost.key is not None and not lost.out_of_memory
        if job.task == Task.VERIFY and is_in_a_kernel:
            self.notes += notes_of_loss(cell, lost, settings)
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
    cells, notes = plan(refs, settings)
    notes += [
        Note(level=ERROR, message=module.message, kind="import", op=module.label)
        for module in broken
    ]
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
    timings, remarks = timings_of(state.published, state.costs, state.card)
    order = {cell.key: at for at, cell in enumerate(cells)}

    def position(record: Cost | Note) -> int:
        return order.get((record.op, record.workload, record.dtype), -1)

    return replace(
        empty_run(state.card, [cell.ref.file for cell in cells]),
        timings=tuple(
            sorted(timings, key=lambda timing: order[timing.op, timing.workload, timing.dtype])
        ),
        costs=tuple(sorted(state.costs, key=lambda cost: (position(cost), cost.target))),
        limits=tuple(sorted(state.limits.values(), key=lambda limit: limit.op)),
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
