"""A launch mode that only watches: kernels are built and tuned as they are with no harness."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kernelgauge.bridge.modes.activation import activate
from kernelgauge.bridge.modes.sessions import Session
from kernelgauge.bridge.triton import binding
from kernelgauge.bridge.triton.autotune import Pick, Tuner, Tuning, label_of, signature_of
from kernelgauge.bridge.triton.binding import KernelCall
from kernelgauge.engines.core.records import Grid
from kernelgauge.model.gpus import DEFAULT_GPU, find_gpu

_real_run = JITFunction.run
_real_autotuned_run = Autotuner.run


class _WarmTuner(Tuner):
    """Leaves each autotuner to its own cache, however that was filled."""

    def __init__(self) -> None:
        super().__init__(Tuning())
        self.running: list[tuple[Any, tuple[Any, ...]]] = []  # each with its launch's signature

    def run(self, autotuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.running.append((autotuner, signature_of(autotuner, args, kwargs)))
        try:
            return _real_autotuned_run(autotuner, *args, **kwargs)
        finally:
            self.running.pop()


class AsTunedSession(Session):
    native = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(find_gpu(DEFAULT_GPU), False, device, Tuning())
        self.tuner = self._warm = _WarmTuner()
        self.picks: list[Pick] = []

    def launch(self, call: KernelCall) -> Any:
        keywords = {
            name: value for name, value in call.kwargs.items() if not hasattr(value, "shape")
        }
        pick = Pick(call.function.fn, keywords)
        for autotuner, signature in self._warm.running:
            if autotuner.base_fn is pick.function:  # A hook may launch other kernels.
                pick = replace(pick, config=autotuner.best_config, signature=signature)

        def grid(named: dict[str, Any]) -> Grid:
            launch = self._describe(call, named, binding.grid_of(call.grid, named))
            config = label_of(pick.config) if pick.config else None
            self.launches.append(replace(launch, config=config))
            self.picks.append(pick)
            return launch.grid

        return _real_run(call.function, *call.args, grid=grid, warmup=call.warmup, **call.kwargs)


def as_tuned(device: torch.device) -> AbstractContextManager[AsTunedSession]:
    """Record the launches of a call that has run before, and the configs that they really use."""
    return activate(AsTunedSession(device))
