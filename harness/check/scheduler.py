"""Check many ops, each search of each in a process of its own. Nothing here imports torch."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from kernelgauge.check.jobs.job import CheckJob, CheckTask, Heartbeat, work
from kernelgauge.check.jobs.parts import Searches
from kernelgauge.check.jobs.planning import parts_of, why_skipped
from kernelgauge.check.results import DtypeResult, OpResult
from kernelgauge.check.settings import CheckSettings
from kernelgauge.check.summaries import OpenObligations
from kernelgauge.model.op import OpRef
from kernelgauge.workers import pool
from kernelgauge.workers.catalog import OpSummary
from kernelgauge.workers.modules import BrokenModule


def result_of_broken(module: BrokenModule) -> OpResult:
    """Stands for the ops that the module would have declared."""
    name = Path(module.source).name
    if module.is_unchecked:
        part = DtypeResult("any", obligations=OpenObligations([module.message]))
        return OpResult(name, module.label, module.source, [part])
    return OpResult(name, module.label, module.source, import_error=module.message)


def _with_warnings_as_failures(result: DtypeResult) -> DtypeResult:
    return replace(result, failures=[*result.failures, *result.warnings], warnings=[])


def _with_time_for_each(ops: Sequence[OpSummary], settings: CheckSettings) -> CheckSettings:
    searches = sum(len(part.searches) for op in ops for part in parts_of(op, settings))
    if settings.time_budget is None or not searches:
        return settings
    return replace(settings, time_budget=settings.time_budget / math.ceil(searches / settings.jobs))


class CheckRun:
    """`results` has every op at all times: what is not finished is `unchecked`."""

    def __init__(
        self, ops: Sequence[OpSummary], settings: CheckSettings, *, fails_fast: bool = False
    ) -> None:
        """With `fails_fast`, an op that has failed starts no further search."""
        self._fails_fast = fails_fast
        self._settings = settings = _with_time_for_each(ops, settings)
        self._ops = {op.ref: op for op in ops}
        self._parts = {op.ref: parts_of(op, settings) for op in ops}
        self._owners: dict[CheckJob, Searches] = {}  # of the jobs that wait or run
        self._waiting: deque[CheckJob] = deque()
        self._shares: dict[CheckJob, float] = {}  # of each search, from 0 to 1
        self._given_up: set[OpRef] = set()
        for part in reversed(self.parts):
            self._put_first(part, part.first_jobs())

    @property
    def parts(self) -> list[Searches]:
        return [part for parts in self._parts.values() for part in parts]

    @property
    def results(self) -> list[OpResult]:
        return [self._result(ref) for ref in self._ops]

    def _result(self, ref: OpRef) -> OpResult:
        op = self._ops[ref]
        why = "after the op failed" if ref in self._given_up else "before it was interrupted"
        results = [result for part in self._parts[ref] for result in part.results(why)]
        if self._settings.strict:
            results = list(map(_with_warnings_as_failures, results))
        return OpResult(
            ref.name,
            ref.label,
            op.file,
            sorted(results, key=lambda result: bool(result.gpu)),
            tolerances=op.tolerances,
            promised=op.guarantees,
            skipped=why_skipped(op, self._settings),
        )

    def _put_first(self, part: Searches, jobs: Sequence[CheckJob]) -> None:
        """Jobs that follow from one go first, so that the ops finish in their order."""
        self._owners.update(dict.fromkeys(jobs, part))
        self._waiting.extendleft(reversed(jobs))

    def _parts_done(self) -> float:
        shares = ([self._shares.get(job, 0.0) for job in part.searches] for part in self.parts)
        return sum(sum(own) / len(own) for own in shares)

    def _is_wanted(self, job: CheckJob) -> bool:
        if job.ref in self._given_up and job.task is not CheckTask.REVIEW:
            del self._owners[job]
            self._shares[job] = 1.0
        return job in self._owners

    def run(
        self,
        on_progress: Callable[[float, str], None] = lambda done, doing: None,
        on_result: Callable[[OpResult], None] = lambda result: None,
        start: pool.Start = pool.Start.SERVER,
        run_jobs: pool.RunJobs | None = None,
    ) -> None:
        """`on_progress` hears how many of `parts` are done; `on_result` each op, in order."""
        settings, unreported = self._settings, list(self._ops)

        def hear(job: CheckJob, beat: Heartbeat | pool.Restarted) -> None:
            if isinstance(beat, pool.Restarted):
                return
            self._shares[job] = beat.share
            if beat.so_far:
                self._owners[job].so_far[job] = beat.so_far
            doing = f"{job.ref.label} {job.dtype}" + (", shrinking" if beat.shrinking else "")
            on_progress(self._parts_done(), doing)

        def report_finished() -> None:
            left = {job.ref for job in self._owners}
            while unreported and unreported[0] not in left:
                on_result(self._result(unreported.pop(0)))

        for job, outcome in (run_jobs or pool.run_jobs)(
            work,
            self._waiting,
            workers=settings.jobs,
            stall_s=settings.timeout,
            start=start,
            gpus=settings.cards,
            cards_of=lambda job: job.cards,
            most_on_cards=settings.most_on_cards,
            on_progress=hear,
            wanted=self._is_wanted,
        ):
            part = self._owners.pop(job)
            self._shares[job] = 1.0
            self._put_first(part, part.jobs_after(job, outcome))
            if part.has_lost_a_process:
                self._given_up.add(job.ref)  # each further dtype might cost another timeout
            elif self._fails_fast and part not in self._owners.values():
                if any(result.failures for result in part.results("")):
                    self._given_up.add(job.ref)
            report_finished()
        report_finished()
