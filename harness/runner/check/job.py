"""What a worker process does for `check`."""

import contextlib
import time
from dataclasses import dataclass, replace
from typing import Any, Final

import torch

from kernelgauge.generate.build import build_sample
from kernelgauge.model.errors import UsageError
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import OpRef
from kernelgauge.runner.check.results import DtypeResult, Failure
from kernelgauge.runner.check.search import Progress, Search
from kernelgauge.runner.check.settings import CheckSettings
from kernelgauge.runner.process import pool, targets
from kernelgauge.runner.repro.codec import Decoder, Encoder, named_dtype, revive_params
from kernelgauge.runner.trial.expectation import Expectation
from kernelgauge.runner.trial.failures import failure_of
from kernelgauge.runner.trial.run import DeviceLost, Platform, Trial

_SNAPSHOT_EVERY_S: Final = 1.0


@dataclass(frozen=True)
class CheckJob:
    ref: OpRef
    dtype: str
    settings: CheckSettings


@dataclass(frozen=True)
class Heartbeat:
    """All that the parent knows if the worker dies before the next one."""

    share: float
    shrinking: bool
    in_kernel: dict[str, Any] | None  # an encoded case
    so_far: DtypeResult | None


def search(job: CheckJob, send: pool.Progress) -> DtypeResult | pool.Lost:
    send(Heartbeat(0.0, False, None, None))
    op = targets.load(job.ref)
    sent = (0.0, 0)

    def report(progress: Progress) -> None:
        nonlocal sent
        due = time.monotonic() - sent[0] > _SNAPSHOT_EVERY_S or len(run.result.failures) != sent[1]
        if due:
            sent = (time.monotonic(), len(run.result.failures))
        case = Encoder().case(op, progress.in_kernel) if progress.in_kernel else None
        send(Heartbeat(progress.share, progress.shrinking, case, run.result if due else None))

    run = Search(op, named_dtype(job.dtype), job.settings, report)
    try:
        return run.run()
    except DeviceLost as error:
        return pool.Lost(Kind.CRASH, str(error))


def bundle_fatal_case(order: tuple[CheckJob, dict[str, Any], Finding], _: pool.Progress) -> Failure:
    """Store the case that a worker died on, without calling the kernel again."""
    job, encoded, finding = order
    op, settings = targets.load(job.ref), job.settings
    stage = Platform(torch.device(settings.device), settings.gpu)
    stored = Decoder([], {}, stage.device).case(encoded)
    case = replace(stored, params=revive_params(op, stored.params))
    with stage.host(op):
        sample = build_sample(op, case, stage.device)
        if op.reference is not None:
            with contextlib.suppress(UsageError):
                Expectation(op, sample, stage.device)  # draws the upstream gradients
    return failure_of(op, Trial(sample), finding, stage, settings.bundles)
