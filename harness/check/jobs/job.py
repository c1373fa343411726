"""What a worker process does for `check`. The parent imports this, and does without torch."""

import time
from dataclasses import dataclass, replace
from enum import Enum
from typing import Final

from kernelgauge.check.results import DtypeResult, Review
from kernelgauge.check.settings import CheckSettings
from kernelgauge.model.declare import parse_dtype
from kernelgauge.model.op import OpRef
from kernelgauge.model.status import Failure
from kernelgauge.workers import cores, pool
from kernelgauge.workers.modules import import_as_on, load

_SNAPSHOT_EVERY_S: Final = 1.0


class CheckTask(Enum):
    SEARCH = "search for a failing case"
    SCOUT = "learn on a GPU whether the op can be emulated"
    SCOUT_EXTENSION = "learn in the emulator whether the op's native code is CUDA C++ that it runs"
    REVIEW = "replay the emulator's failures on a GPU"


@dataclass(frozen=True)
class CheckJob:
    ref: OpRef
    dtype: str
    settings: CheckSettings
    is_further_gpu: bool = False
    task: CheckTask = CheckTask.SEARCH
    cards: int = 0  # the real GPUs that its worker sees
    # The failures to review, each with its bundle's bytes, since the GPU may be on another machine.
    failures: tuple[tuple[Failure, bytes], ...] = ()
    emulates_extension: bool = False  # The emulator has run the native code too.

    def empty_result(self) -> DtypeResult:
        return DtypeResult(self.dtype, gpu=self.settings.gpu if self.is_further_gpu else "")


@dataclass(frozen=True)
class Heartbeat:
    """All that the parent knows if it is interrupted before the next one."""

    share: float
    shrinking: bool
    so_far: DtypeResult | None


def work(job: CheckJob, emit: pool.Emit) -> DtypeResult | list[Review] | bool:
    from kernelgauge.check.jobs import extensions, on_a_gpu

    import_as_on(job.settings.gpu)
    match job.task:
        case CheckTask.SEARCH:
            return _search(job, emit)
        case CheckTask.SCOUT:
            dtype = parse_dtype(job.dtype)
            return on_a_gpu.runs_native_code(load(job.ref), job.ref, dtype, job.settings)
        case CheckTask.SCOUT_EXTENSION:
            return extensions.is_emulated(job.ref, parse_dtype(job.dtype), job.settings)
        case CheckTask.REVIEW:
            op, settings = load(job.ref), job.settings
            return [
                on_a_gpu.review(op, *each, settings, job.emulates_extension)
                for each in job.failures
            ]


def _search(job: CheckJob, emit: pool.Emit) -> DtypeResult:
    from kernelgauge.check.search import Progress, Search

    gpu = job.empty_result().gpu
    sent_at, failures_sent = 0.0, 0

    def report(progress: Progress) -> None:
        nonlocal sent_at, failures_sent
        so_far = None
        if time.monotonic() - sent_at > _SNAPSHOT_EVERY_S or search.failure_count != failures_sent:
            sent_at, failures_sent = time.monotonic(), search.failure_count
            so_far = replace(search.result_so_far(), gpu=gpu)
        emit(Heartbeat(progress.share, progress.shrinking, so_far))

    op, dtype = load(job.ref), parse_dtype(job.dtype)
    can_fork = job.settings.jobs > 1 and pool.Start.like_this_process() is pool.Start.FORK
    search = Search(op, dtype, job.settings, report, ref=job.ref, uses_idle_cores=can_fork)
    result = replace(search.advised(search.run()), gpu=gpu)
    if cores.why_alone() and not result.failures:
        result = replace(result, notes=[*result.notes, cores.why_alone()])
    return result
