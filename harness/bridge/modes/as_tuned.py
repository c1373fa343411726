"""A launch mode that only watches: kernels are built and tuned as they are with no harness."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from kernelgauge.bridge.front_end import KernelCall
from kernelgauge.bridge.modes.activation import activate
from kernelgauge.bridge.modes.sessions import Session
from kernelgauge.bridge.tuning.tuner import Pick, Tuning, label_of
from kernelgauge.bridge.tuning.warm import WarmTuner
from kernelgauge.engines.core.records import Grid
from kernelgauge.model.gpus import DEFAULT_GPU, find_gpu


class AsTunedSession(Session):
    native = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(find_gpu(DEFAULT_GPU), False, device, Tuning())
        self.tuner = self._warm = WarmTuner()
        self.picks: list[Pick] = []

    def launch(self, call: KernelCall) -> Any:
        pick = self._warm.pick_for(call.function, call.kwargs)

        def record(grid: Grid, constants: dict[str, Any]) -> None:
            config = label_of(pick.config) if pick.config else None
            self.launches.append(replace(self._describe(call, grid, constants), config=config))
            self.picks.append(pick)

        return call.run_on_gpu(record, with_assertions=False)


def as_tuned(device: torch.device) -> AbstractContextManager[AsTunedSession]:
    """Record the launches of a call that has run before, and the configs that they really use."""
    return activate(AsTunedSession(device))
