"""What a worker process does for `check`. The parent imports this, and does without torch."""

import time
from dataclasses import dataclass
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
    REVIEW = "replay the emulator's failures on a GPU"


@dataclass(frozen=True)
class CheckJob:
    ref: OpRef
    dtype: str
    settings: CheckSettings
    is_further_gpu: bool = False
    task: CheckTask = CheckTask.SEARCH
    cards: int = 0  # the real GPUs that its worker sees
    # Those to review, each with the content of its bundle, since the GPU may be another machine's.
    failures: tuple[tuple[Failure, bytes], ...] = ()

    def empty_result(self) -> DtypeResult:
        return DtypeResult(self.dtype, gpu=self.settings.gpu if self.is_further_gpu else "")


@dataclass(frozen=True)
class Heartbeat:
    """All that the parent knows if it is interrupted before the next one."""

    share: float
    shrinking: bool
    so_far: DtypeResult | None


def work(job: CheckJob, emit: pool.Emit) -> DtypeResult | list[Review] | bool:
    from kernelgauge.check import on_a_gpu

    import_as_on(job.settings.gpu)
    match job.task:
        case CheckTask.SEARCH:
            return _search(job, emit)
        case CheckTask.SCOUT:
            dtype = parse_dtype(job.dtype)
            return on_a_gpu.runs_native_code(load(job.ref), job.ref, dtype, job.settings)
        case CheckTask.REVIEW:
            op = load(job.ref)
            return [on_a_gpu.review(op, *each, job.settings) for each in job.failures]


def _search(job: CheckJob, emit: pool.Emit) -> DtypeResult:
    from kernelgauge.check.search import Progress, Search

    sent = (0.0, 0)

    def report(progress: Progress) -> None:
        nonlocal sent
        due = time.monotonic() - sent[0] > _SNAPSHOT_EVERY_S or len(run.result.failures) != sent[1]
        if due:
            sent = (time.monotonic(), len(run.result.failures))
        emit(Heartbeat(progress.share, progress.shrinking, run.result if due else None))

    op, dtype = load(job.ref), parse_dtype(job.dtype)
    shares = job.settings.jobs > 1 and pool.Start.like_this_process() is pool.Start.FORK
    run = Search(op, dtype, job.settings, report, ref=job.ref, shares=shares)
    run.result.gpu = job.empty_result().gpu
    result = run.run()
    run.advise()
    if cores.why_alone() and not result.failures:
        result.notes.append(cores.why_alone())
    return result
