"""Mutate many ops, each in a process of its own. Nothing here imports torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kernelgauge.check.settings import CheckSettings
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.gpus import default_among
from kernelgauge.model.op import OpRef
from kernelgauge.tools.mutate.results import MutationResult
from kernelgauge.workers import pool
from kernelgauge.workers.catalog import OpSummary
from kernelgauge.workers.isolation import Lost
from kernelgauge.workers.modules import import_as_on, load
from kernelgauge.workers.scratch import scratch_folder


@dataclass(frozen=True)
class MutationJob:
    ref: OpRef
    settings: CheckSettings
    most: int | None  # mutants to try


def _mutate(job: MutationJob, emit: pool.Emit) -> MutationResult:
    from kernelgauge.model.op import dtype_name
    from kernelgauge.tools.mutate.campaign import Campaign

    import_as_on(job.settings.gpu)
    op, settings, result = load(job.ref), job.settings, MutationResult(job.ref.name, job.ref.label)
    wanted = [
        dtype
        for dtype in op.dtypes
        if dtype_name(dtype) in (settings.dtypes or [dtype_name(dtype)])
    ]
    if not wanted or (op.devices is not None and "cpu" not in op.devices):
        return replace(result, problem="skipped: it does not run on a CPU in these dtypes")
    if op.gpus and settings.gpu not in op.gpus:
        return replace(result, problem=f"skipped: it is for {' or '.join(op.gpus)} only")
    with scratch_folder(settings.bundles) as folder:
        settings = replace(settings, bundles=folder)
        return Campaign(replace(op, dtypes=tuple(wanted)), settings, folder, emit).run(
            result, job.most
        )


def mutate(
    ops: Sequence[OpSummary],
    settings: CheckSettings,
    most: int | None,
    on_progress: Callable[[OpRef, MutationResult | None], None],
) -> Iterator[MutationResult]:
    """Yield results as they finish. Workers that no op needs go to the ops' mutants."""
    at_once = min(settings.jobs, max(len(ops), 1))

    def hear(job: MutationJob, message: object) -> None:
        on_progress(job.ref, message if isinstance(message, MutationResult) else None)

    with scratch_folder() as scratch:
        own = replace(settings, jobs=settings.jobs // at_once, bundles=scratch)
        jobs = []
        for op in ops:
            gpu = settings.gpu if settings.only_that_gpu else default_among(op.gpus)
            jobs.append(MutationJob(op.ref, replace(own, gpu=gpu), most))
        stall_s = max(settings.timeout, pool.STARTUP_S)
        for job, outcome in pool.run_jobs(
            _mutate, jobs, workers=at_once, stall_s=stall_s, on_progress=hear
        ):
            if isinstance(outcome, Lost):
                problem, ref = outcome.message, job.ref
                outcome = MutationResult(
                    ref.name, ref.label, problem=problem, exit_code=ExitCode.ERROR
                )
            yield outcome
