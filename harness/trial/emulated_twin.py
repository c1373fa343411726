"""The emulator's run of a case that a GPU seems to have got wrong.

A GPU has no exact run, so the noise allowance alone would call a right kernel wrong wherever it
rounds elsewhere than its reference. The emulator can tell what rounding to expect of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Final

import torch

from kernelgauge import bridge
from kernelgauge.judge.allowance import distance
from kernelgauge.judge.compare import Comparison
from kernelgauge.judge.precision import rms
from kernelgauge.model.op import Op
from kernelgauge.trial.expectation import Expectation
from kernelgauge.trial.fresh_run import fresh_run
from kernelgauge.trial.on_the_host import HostSample
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.sides import Outputs

_SAME_ORACLE: Final = 1e-6  # of its RMS; random numbers differ between devices
_DISAGREEMENT: Final = (
    "The emulator passes this case, so the GPU does something that it does not model."
)

Judge = Callable[[int, str, torch.Tensor, float, Sequence[bridge.Launch]], Comparison]


class EmulatedTwin:
    def __init__(
        self,
        op: Op,
        on_gpu: Expectation,
        platform: Platform,
        judge_of: Callable[[Expectation, Platform], Judge],
    ) -> None:
        self._op, self._on_gpu, self._platform, self._judge_of = op, on_gpu, platform, judge_of

    @cached_property
    def _run(self) -> tuple[HostSample, list[Outputs], list[bridge.Launch], Judge] | None:
        op, on_gpu = self._op, self._on_gpu
        try:
            host = HostSample(op, on_gpu.sample, self._platform, on_gpu.oracle.elements)
            with host.entered():
                expectation = Expectation(op, host.sample, host.platform.device)
                outputs, launches = fresh_run(op, expectation.sample, host.platform)
        except Exception:  # The GPU's failure then stands as it is.
            return None
        return host, outputs, launches, self._judge_of(expectation, host.platform)

    def _comparison(self, step: int, name: str, slack: float) -> Comparison | None:
        if self._run is None:
            return None
        host, steps, launches, judge = self._run
        values = steps[step - 1].values.get(name)
        if not isinstance(values, torch.Tensor):
            return None
        with host.entered():
            return judge(step, name, values, slack, launches)

    def reviewing(self, seen: Comparison, step: int, slack: float) -> Comparison:
        """The GPU's failure with the emulator's diagnosis, or held to the emulator's allowance."""
        twin, device = self._comparison(step, seen.name, slack), seen.expected.device
        if twin is None or twin.expected.shape != seen.expected.shape:
            return seen
        apart = distance(twin.expected.to(device), seen.expected)
        if rms(apart) > _SAME_ORACLE * rms(seen.expected.double()):
            return seen
        if twin.margin > 1:
            said = f"The emulator fails this case too. {twin.diagnosis}".strip()
            seen = replace(seen, cause=twin.cause, source=twin.source)
            return replace(seen, diagnosis=said, emulator_agrees=True)
        allowed = torch.maximum(seen.allowed, twin.allowed.to(device))
        ratio = (distance(seen.actual, seen.expected) / allowed).nan_to_num_(0, torch.inf)
        ratio = torch.where(seen.ratio.isinf(), seen.ratio, torch.minimum(ratio, seen.ratio))
        seen = replace(seen, allowed=allowed, ratio=ratio, diagnosis="")
        if seen.margin <= 1:
            return seen
        return replace(seen, diagnosis=_DISAGREEMENT, emulator_agrees=False)
