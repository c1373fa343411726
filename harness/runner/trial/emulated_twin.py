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
from kernelgauge.generate.copies import private_copy
from kernelgauge.judge.allowance import distance
from kernelgauge.judge.compare import Comparison
from kernelgauge.judge.precision import rms
from kernelgauge.model.op import Op
from kernelgauge.runner.trial.expectation import Expectation
from kernelgauge.runner.trial.fresh_run import fresh_run
from kernelgauge.runner.trial.platform import Platform
from kernelgauge.runner.trial.sides import Outputs

_MOST_ELEMENTS: Final = 200_000_000  # that the reference touches: some ten seconds of emulation
_SAME_ORACLE: Final = 1e-6  # of its RMS; random numbers differ between devices

Judge = Callable[[int, str, torch.Tensor, float, Sequence[bridge.Launch]], Comparison]


class EmulatedTwin:
    def __init__(
        self,
        op: Op,
        on_gpu: Expectation,
        gpu: str,
        judge_of: Callable[[Expectation, Platform], Judge],
    ) -> None:
        self._op, self._on_gpu, self._judge_of = op, on_gpu, judge_of
        self._platform = Platform(torch.device("cpu"), gpu)

    @cached_property
    def _run(self) -> tuple[list[Outputs], list[bridge.Launch], Judge] | None:
        op, platform, sample = self._op, self._platform, self._on_gpu.sample
        if self._on_gpu.oracle.elements > _MOST_ELEMENTS:
            return None
        steps, upstream = private_copy((sample.steps, sample.upstream), platform.device)
        sample = replace(sample, steps=steps, upstream=upstream, earlier=None)
        try:
            expectation = Expectation(op, sample, platform.device)
            outputs, launches = fresh_run(op, expectation.sample, platform)
        except Exception:  # such as a tensor that the kernel keeps on the GPU
            return None
        return outputs, launches, self._judge_of(expectation, platform)

    def _comparison(self, step: int, name: str, slack: float) -> Comparison | None:
        with self._platform.host(self._op):
            if self._run is None:
                return None
            steps, launches, judge = self._run
            values = steps[step - 1].values.get(name)
            return (
                judge(step, name, values, slack, launches)
                if isinstance(values, torch.Tensor)
                else None
            )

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
            return replace(seen, cause=twin.cause, diagnosis=said, source=twin.source)
        allowed = torch.maximum(seen.allowed, twin.allowed.to(device))
        ratio = (distance(seen.actual, seen.expected) / allowed).nan_to_num_(0, torch.inf)
        ratio = torch.where(seen.ratio.isinf(), seen.ratio, torch.minimum(ratio, seen.ratio))
        said = "The emulator passes this case, so the GPU does something that it does not model."
        return replace(seen, allowed=allowed, ratio=ratio, diagnosis=said * bool(ratio.max() > 1))
