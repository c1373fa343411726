"""Learn whether the native code that a GPU has run is an extension that the emulator runs too."""

import contextlib
import itertools

import torch

from kernelgauge.check.jobs.on_a_gpu import SCOUTED_CASES
from kernelgauge.check.settings import CheckSettings
from kernelgauge.generate.build import build_sample
from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import OpRef
from kernelgauge.trial.calls.kernel_run import KernelRun
from kernelgauge.trial.platform import Platform
from kernelgauge.workers import isolation
from kernelgauge.workers.modules import load


def is_emulated(ref: OpRef, dtype: torch.dtype, settings: CheckSettings) -> bool:
    """Call this in a worker that sees no GPU, where any other native code can only fail."""
    platform, key = Platform(torch.device("cpu"), settings.gpu), f"{ref.name} for its extension"
    if isolation.loss_at(key):  # It has crashed an earlier worker.
        return False
    with contextlib.suppress(UsageError):
        op = load(ref)
        for case in itertools.islice(Schedule(op, dtype, settings.seed), SCOUTED_CASES):
            with platform.host(op):
                sample = build_sample(op, case, platform.device)
                run = KernelRun(op, sample, platform, key)
                with run.recording():
                    list(run.calls())
            if any(launch.cuda_arch for launch in run.launches):
                return True
    return False
