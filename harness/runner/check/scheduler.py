"""Check many ops, each dtype of each in a process of its own. Nothing here imports torch."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from kernelgauge.model.findings import Kind
from kernelgauge.model.gpus import EMULATED, GPUS
from kernelgauge.model.op import OpRef
from kernelgauge.model.status import Failure
from kernelgauge.runner.check.job import CheckJob, Heartbeat, search
from kernelgauge.runner.check.results import DtypeResult, OpResult
from kernelgauge.runner.check.settings import CheckSettings
from kernelgauge.runner.process import pool
from kernelgauge.runner.process.catalog import OpSummary
from kernelgauge.runner.process.isolation import Lost
from kernelgauge.runner.process.modules import BrokenModule


def _cards(op: OpSummary, settings: CheckSettings) -> list[str]:
    """Those to check the op for. On a real GPU that is at most the one which it is like."""
    if not op.gpus:
        return [settings.gpu]
    if settings.device == "cuda":
        return [name for name in op.gpus if GPUS[name].arch == settings.arch][:1]
    emulated = [name for name in op.gpus if name in EMULATED]
    return [name for name in emulated if name == settings.gpu or not settings.only_that_gpu]


def _plan(op: OpSummary, settings: CheckSettings) -> tuple[OpResult, list[CheckJob]]:
    """An empty result for `op`, and the jobs to fill it with."""
    result = OpResult(
        op.ref.name, op.ref.label, op.file, tolerances=op.tolerances, promised=op.guarantees
    )
    dtypes = [name for name in op.dtypes if settings.dtypes is None or name in settings.dtypes]
    cards = _cards(op, settings)
    if op.unreached:
        result.skipped = op.unreached
    elif op.devices is not None and settings.device not in op.devices:
        result.skipped = f"it runs on {' or '.join(op.devices)} only"
    elif not cards:
        result.skipped = f"it is for {' or '.join(op.gpus)} only"
    elif not dtypes:
        result.skipped = f"its dtypes are {', '.join(op.dtypes)}"
    open_findings = tuple(item for item in settings.open_findings if item[0] == op.ref.label)
    jobs = [
        CheckJob(
            op.ref,
            dtype,
            replace(
                settings,
                gpu=card if card in EMULATED else settings.gpu,
                leads=settings.leads and not at,
                open_findings=open_findings,
            ),
            card != cards[0],
        )
        for at, (card, dtype) in enumerate(itertools.product(cards, dtypes))
    ]
    return result, [] if result.skipped else jobs


def result_of_broken(module: BrokenModule) -> OpResult:
    """Stands for the ops that the module would have declared."""
    name = Path(module.source).name
    return OpResult(name, module.label, module.source, import_error=module.message)


class CheckRun:
    """`results` has every op at all times: what is not finished is `unchecked`."""

    def __init__(self, ops: Sequence[OpSummary], settings: CheckSettings) -> None:
        self._settings = settings
        planned = {op.ref: _plan(op, settings) for op in ops}
        self._results = {ref: result for ref, (result, _) in planned.items()}
        self.jobs = [job for _, jobs in planned.values() for job in jobs]
        if settings.time_budget is not None and self.jobs:
            each = settings.time_budget / math.ceil(len(self.jobs) / settings.jobs)
            self.jobs = [
                replace(job, settings=replace(job.settings, time_budget=each)) for job in self.jobs
            ]
        self._so_far: dict[CheckJob, DtypeResult] = {}
        self._done: dict[CheckJob, DtypeResult] = {}
        self._given_up: set[OpRef] = set()

    def _result(self, ref: OpRef) -> OpResult:
        parts = [
            self._done.get(job) or self._unfinished(job) for job in self.jobs if job.ref == ref
        ]
        return replace(self._results[ref], parts=parts)

    def _unfinished(self, job: CheckJob) -> DtypeResult:
        part = self._so_far.get(job, job.empty_result())
        why = "after the op failed" if job.ref in self._given_up else "before it was interrupted"
        return replace(part, unchecked=[*part.unchecked, f"{part.label} was not finished {why}"])

    @property
    def results(self) -> list[OpResult]:
        return [self._result(ref) for ref in self._results]

    def run(
        self,
        on_progress: Callable[[float, str], None] = lambda done, doing: None,
        on_result: Callable[[OpResult], None] = lambda result: None,
        start: pool.Start = pool.Start.SERVER,
        run_jobs: pool.RunJobs | None = None,
    ) -> None:
        """`on_progress` hears how many of `jobs` are done; `on_result` each op, in order."""
        settings, unreported = self._settings, list(self._results)
        dropped: set[CheckJob] = set()
        shares: dict[CheckJob, float] = {}

        def hear(job: CheckJob, beat: Heartbeat | pool.Restarted) -> None:
            if isinstance(beat, pool.Restarted):
                return
            shares[job] = beat.share
            if beat.so_far:
                self._so_far[job] = beat.so_far
            running = sum(share for one, share in shares.items() if one not in self._done)
            doing = f"{job.ref.label} {job.dtype}" + ", shrinking" * beat.shrinking
            on_progress(len(self._done) + len(dropped) + running, doing)

        def wanted(job: CheckJob) -> bool:
            if job.ref in self._given_up:
                dropped.add(job)
            return job not in dropped

        def report_finished() -> None:
            left = {job.ref for job in self.jobs if job not in self._done and job not in dropped}
            while unreported and unreported[0] not in left:
                on_result(self._result(unreported.pop(0)))

        for job, outcome in (run_jobs or pool.run_jobs)(
            search,
            self.jobs,
            workers=settings.jobs,
            stall_s=settings.timeout,
            start=start,
            gpus=settings.cards,
            on_progress=hear,
            wanted=wanted,
        ):
            if isinstance(outcome, Lost) or outcome.lost_process:
                self._given_up.add(job.ref)  # each further dtype might cost another timeout
            self._done[job] = (
                self._after_loss(job, outcome) if isinstance(outcome, Lost) else outcome
            )
            report_finished()
        report_finished()

    def _after_loss(self, job: CheckJob, lost: Lost) -> DtypeResult:
        """For a loss that the job could not turn into a finding by starting again."""
        part = self._so_far.get(job, job.empty_result())
        if lost.kind is Kind.EXCEPTION:
            return replace(part, error=lost.message)
        if lost.out_of_memory:
            return replace(part, unchecked=[f"out of memory: {lost.message}"])
        if lost.key is None:
            message = f"outside the kernel, in the builder, reference or dry run: {lost.reason}"
            return replace(part, unchecked=[message])
        return replace(part, failures=[*part.failures, Failure(lost.finding, job.dtype)])
