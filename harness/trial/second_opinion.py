"""The emulator's trial of a sample that a GPU has passed, for a caller with no workers."""

import contextlib
from typing import Any

import torch

from kernelgauge.judge.judgement import Effort
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import DeclarationError, Unsupported
from kernelgauge.model.findings import SHOWN_BY_ANY_GPU
from kernelgauge.model.op import Op
from kernelgauge.trial.calls.on_the_host import HostSample
from kernelgauge.trial.guarantees import run_sample
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import triage


def second_opinion(
    op: Op, sample: Sample, on_gpu: Platform, elements: int, **options: Any
) -> Trial:
    """Emulate a sample that lies on a GPU. The findings count as the GPU's own would.

    `elements` are those of the GPU's trial, and the `options` those of `run_trial`.

    Where the call cannot be emulated as a whole, the GPU runs it again, with each Triton launch
    mirrored in the emulator. A fault that the GPU would have shown, and did not, is such a case.
    """
    with contextlib.suppress(Unsupported, DeclarationError, torch.OutOfMemoryError):
        host = HostSample(op, sample, on_gpu, elements)
        with host.entered():
            trial = run_sample(
                host.op, host.sample, host.platform, effort=Effort.DIAGNOSED, **options
            )
        kinds = {finding.kind for finding in triage(op, trial).new}
        if not trial.unchecked and kinds.isdisjoint(SHOWN_BY_ANY_GPU):
            return trial
    mirroring = on_gpu.emulating(mirrors=True)
    return run_sample(op, sample, mirroring, effort=Effort.DIAGNOSED, **options)
