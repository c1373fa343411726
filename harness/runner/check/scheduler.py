"""Check many ops, each dtype of each in a process of its own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op, OpRef, dtype_name
from kernelgauge.runner.check.job import CheckJob, Heartbeat, bundle_fatal_case, search
from kernelgauge.runner.check.results import DtypeResult, Failure, OpResult
from kernelgauge.runner.check.settings import CheckSettings
from kernelgauge.runner.process import pool, targets


def plan(op: Op, settings: CheckSettings) -> tuple[OpResult, list[str]]:
    """An empty result for `op`, and the dtypes to fill it with."""
    tolerances = tuple(f"{name or 'all results'}: {tol}" for name, tol in op.tolerance.items())
    result = OpResult(op.name, str(op.file), tolerances=tolerances)
    declared = [dtype_name(dtype) for dtype in op.dtypes]
    dtypes = [name for name in declared if settings.dtypes is None or name in settings.dtypes]
    if op.devices is not None and settings.device not in op.devices:
        result.skipped = f"it runs on {' or '.join(op.devices)} only"
    elif not dtypes:
        result.skipped = f"its dtypes are {', '.join(declared)}"
    return result, [] if result.skipped else dtypes


class Check:
    """`results` has every op at all times: what is not finished is `unchecked`."""

    def __init__(self, refs: Sequence[OpRef], settings: CheckSettings) -> None:
        self._settings = settings
        planned = {ref: plan(targets.load(ref), settings) for ref in refs}
        self._results = {ref: result for ref, (result, _) in planned.items()}
        count = sum(len(dtypes) for _, dtypes in planned.values())
        if settings.time_budget is not None and count:
            rounds = math.ceil(count / settings.jobs)
            settings = replace(settings, time_budget=settings.time_budget / rounds)
        self.jobs = [
            CheckJob(ref, d, settings) for ref, (_, dtypes) in planned.items() for d in dtypes
        ]
        self._beats: dict[CheckJob, Heartbeat] = {}
        self._so_far: dict[CheckJob, DtypeResult] = {}
        self._done: dict[CheckJob, DtypeResult] = {}
        self._given_up: set[OpRef] = set()

    def _result(self, ref: OpRef) -> OpResult:
        parts = [
            self._done.get(job) or self._unfinished(job) for job in self.jobs if job.ref == ref
        ]
        return replace(self._results[ref], parts=parts)

    def _unfinished(self, job: CheckJob) -> DtypeResult:
        part = self._so_far.get(job, DtypeResult(job.dtype))
        why = "after the op failed" if job.ref in self._given_up else "before it was interrupted"
        return replace(part, unchecked=[*part.unchecked, f"{job.dtype} was not finished {why}"])

    @property
    def results(self) -> list[OpResult]:
        return [self._result(ref) for ref in self._results]

    def run(
        self,
        on_progress: Callable[[float, str], None] = lambda done, doing: None,
        on_result: Callable[[OpResult], None] = lambda result: None,
    ) -> None:
        """`on_progress` hears how many of `jobs` are done; `on_result` each op, in order."""
        settings, unreported = self._settings, list(self._results)
        dropped: set[CheckJob] = set()

        def hear(job: CheckJob, beat: Heartbeat) -> None:
            self._beats[job] = beat
            if beat.so_far:
                self._so_far[job] = beat.so_far
            running = sum(b.share for one, b in self._beats.items() if one not in self._done)
            doing = f"{job.ref.name} {job.dtype}" + ", shrinking" * beat.shrinking
            on_progress(len(self._done) + len(dropped) + running, doing)

        def wanted(job: CheckJob) -> bool:
            if job.ref in self._given_up:
                dropped.add(job)
            return job not in dropped

        def report_finished() -> None:
            left = {job.ref for job in self.jobs if job not in self._done and job not in dropped}
            while unreported and unreported[0] not in left:
                on_result(self._result(unreported.pop(0)))

        for job, outcome in pool.run_jobs(
            search,
            self.jobs,
            workers=settings.jobs,
            stall_s=settings.timeout,
            gpus=torch.cuda.device_count() if settings.device == "cuda" else 0,
            on_progress=hear,
            wanted=wanted,
        ):
            if isinstance(outcome, pool.Lost):
                self._given_up.add(job.ref)  # each further dtype might cost another timeout
                outcome = self._mourn(job, outcome)
            self._done[job] = outcome
            report_finished()
        report_finished()

    def _mourn(self, job: CheckJob, lost: pool.Lost) -> DtypeResult:
        part, beat = self._so_far.get(job, DtypeResult(job.dtype)), self._beats.get(job)
        if lost.kind is Kind.EXCEPTION:
            return replace(part, error=lost.message)
        hint = " (--timeout sets the limit)" if lost.kind is Kind.HANG else ""
        if beat is None or beat.in_kernel is None:
            message = f"outside the kernel, in the builder, reference or dry run: {lost.message}"
            return replace(part, unchecked=[message + hint])
        verb = "did not return" if lost.kind is Kind.HANG else "crashed"
        finding = Finding(lost.kind, f"the kernel {verb}: {lost.message}{hint}")
        order = (job, beat.in_kernel, finding)
        [(_, stored)] = pool.run_jobs(bundle_fatal_case, [order], stall_s=job.settings.timeout)
        failure = stored if isinstance(stored, Failure) else Failure(finding, job.dtype)
        return replace(part, failures=[*part.failures, failure])
