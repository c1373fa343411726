"""What a worker process does for `check`."""

import time
from dataclasses import dataclass
from typing import Final

from kernelgauge.model.declare import parse_dtype
from kernelgauge.model.op import OpRef
from kernelgauge.runner.check.results import DtypeResult
from kernelgauge.runner.check.settings import CheckSettings
from kernelgauge.runner.process import cores, pool
from kernelgauge.runner.process.modules import import_as_on, load

_SNAPSHOT_EVERY_S: Final = 1.0


@dataclass(frozen=True)
class CheckJob:
    ref: OpRef
    dtype: str
    settings: CheckSettings
    is_further_gpu: bool = False

    def empty_result(self) -> DtypeResult:
        return DtypeResult(self.dtype, gpu=self.settings.gpu * self.is_further_gpu)


@dataclass(frozen=True)
class Heartbeat:
    """All that the parent knows if it is interrupted before the next one."""

    share: float
    shrinking: bool
    so_far: DtypeResult | None


def search(job: CheckJob, emit: pool.Emit) -> DtypeResult:
    from kernelgauge.runner.check.search import Progress, Search  # the parent does without torch

    sent = (0.0, 0)

    def report(progress: Progress) -> None:
        nonlocal sent
        due = time.monotonic() - sent[0] > _SNAPSHOT_EVERY_S or len(run.result.failures) != sent[1]
        if due:
            sent = (time.monotonic(), len(run.result.failures))
        emit(Heartbeat(progress.share, progress.shrinking, run.result if due else None))

    import_as_on(job.settings.gpu)
    op, dtype = load(job.ref), parse_dtype(job.dtype)
    shares = job.settings.jobs > 1 and pool.Start.like_this_process() is pool.Start.FORK
    run = Search(op, dtype, job.settings, report, ref=job.ref, shares=shares)
    run.result.gpu = job.empty_result().gpu
    result = run.run()
    run.advise()
    if cores.why_alone() and not result.failures:
        result.notes.append(cores.why_alone())
    return result
