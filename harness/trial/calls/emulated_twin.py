"""The emulator's run of a case that a GPU seems to have got wrong, for `judge.gpu_review`."""

from dataclasses import dataclass
from functools import cached_property

import torch

from kernelgauge import bridge
from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.judgement import Effort, Judgement, KernelOutput
from kernelgauge.judge.outputs import Outputs
from kernelgauge.judge.runs import Expectation
from kernelgauge.model.op import Op
from kernelgauge.trial.calls.for_the_judge import runs_for
from kernelgauge.trial.calls.fresh_run import fresh_run
from kernelgauge.trial.calls.on_the_host import HostSample
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import launch_facts


@dataclass(frozen=True)
class _Emulated:
    host: HostSample
    steps: list[Outputs]
    launches: list[bridge.Launch]
    judgement: Judgement


class EmulatedTwin:
    def __init__(
        self, op: Op, on_gpu: Expectation, platform: Platform, key: str, effort: Effort
    ) -> None:
        self._op, self._on_gpu, self._platform = op, on_gpu, platform
        self._key, self._effort = key, effort

    @cached_property
    def _emulated(self) -> _Emulated | None:
        op, on_gpu = self._op, self._on_gpu
        try:
            host = HostSample(op, on_gpu.sample, self._platform, on_gpu.oracle.elements)
            runs = runs_for(host.op, host.platform, self._key)
            with host.entered():
                expectation = runs.reference(host.sample)
                steps, launches = fresh_run(op, expectation.sample, host.platform)
        except Exception:  # The GPU's failure then stands as it is.
            return None
        return _Emulated(host, steps, launches, Judgement(op, expectation, runs, self._effort))

    def comparison(self, step: int, name: str, slack: float) -> Comparison | None:
        if (emulated := self._emulated) is None:
            return None
        values = emulated.steps[step - 1].values.get(name)
        if not isinstance(values, torch.Tensor):
            return None
        output = KernelOutput(step, name, values, slack, launch_facts(emulated.launches))
        with emulated.host.entered():
            return emulated.judgement.compare(output)
