"""What the test of a guarantee is given: one sample, and ways to run the kernel on it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from kernelgauge.generate.copies import first_difference, tensors
from kernelgauge.generate.float4 import FLOAT4
from kernelgauge.judge.judgement import Effort
from kernelgauge.judge.outputs import Outputs
from kernelgauge.model.case import PLAIN, Case, Sample
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.op import Op
from kernelgauge.trial.calls.kernel_run import KernelRun
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import Trial
from kernelgauge.trial.run import key_of, run_trial
from kernelgauge.trial.triage import triage

Function = Callable[..., Any]


class PlainFault(Exception):
    """The kernel fails the case in an ordinary call, so the guarantee is not to blame."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial


@dataclass(frozen=True)
class Unjudged:
    """One call of the kernel, forward and backward, that nothing has judged."""

    outputs: Outputs
    trial: Trial  # its findings are only what it raised

    @property
    def values(self) -> dict[str, torch.Tensor]:
        return tensors(self.outputs.values)

    @property
    def has_ended(self) -> bool:
        return self.trial.kernel.error is None

    @property
    def has_refused(self) -> bool:
        """Whether the kernel's own code raised, and not the emulator or the card."""
        trial = self.trial
        if trial.kernel.error is None or trial.unchecked or trial.kernel.crashed:
            return False
        return not isinstance(trial.kernel.error, KernelFault)


def with_contiguous_inputs(case: Case) -> Case:
    return replace(case, specs=tuple(replace(spec, layout=PLAIN.layout) for spec in case.specs))


@dataclass(frozen=True)
class Probe:
    op: Op
    sample: Sample  # of one step
    platform: Platform
    effort: Effort
    case: Case  # as it was drawn

    def run(self, calling: Function | None = None) -> Unjudged:
        """`calling` takes the kernel's place."""
        op = replace(self.op, kernel=calling or self.op.kernel, reference=None)
        kernel = KernelRun(op, self.sample, self.platform, key_of(op, self.sample))
        with kernel.recording():
            outputs = [outputs for _, outputs in kernel.calls()]
        return Unjudged(outputs[0] if outputs else Outputs(), kernel.completing(Trial(self.sample)))

    @cached_property
    def plain(self) -> Unjudged:
        run = self.run()
        if not run.has_ended:
            raise PlainFault(run.trial)
        return run

    @property
    def is_empty(self) -> bool:
        return not any(tensor.numel() for tensor in self.plain.values.values())

    @property
    def has_finite_inputs(self) -> bool:
        given = tensors(self.sample.steps[0]).values()
        floats = [
            tensor for tensor in given if tensor.is_floating_point() and tensor.dtype != FLOAT4
        ]
        return all(tensor.float().isfinite().all() for tensor in floats)

    def judged(self, calling: Function | None = None) -> Trial:
        return run_trial(self.op, self.sample, self.platform, effort=self.effort, calling=calling)

    @cached_property
    def judged_plain(self) -> Trial:
        return self.judged()

    def held_to_plain(self, calling: Function, run: Unjudged) -> Trial:
        """Judge a changed call. The search has judged plain calls, so their bits simply pass."""
        if not run.has_ended or first_difference(self.plain.values, run.values) is None:
            return run.trial
        trial = self.judged(calling)
        if trial.findings and triage(self.op, self.judged_plain).new:
            raise PlainFault(self.judged_plain)
        return trial
