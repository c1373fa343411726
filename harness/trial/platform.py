"""Where ops run: on a real GPU, or on a CPU that passes for one."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final

import torch

from kernelgauge import bridge
from kernelgauge.model.errors import describe
from kernelgauge.model.findings import Kind
from kernelgauge.model.gpus import DEFAULT_GPU
from kernelgauge.model.op import Op
from kernelgauge.workers import isolation

_CUDA_ERROR_ASSERT: Final = 710


@dataclass(frozen=True)
class Platform:
    device: torch.device
    gpu: str = DEFAULT_GPU  # the one that a CPU passes for
    emulation: bridge.Emulation = field(default_factory=lambda: bridge.Emulation(host_apart=True))
    pinned: Sequence[bridge.Pick] = ()  # the configs of a timed call, which every run repeats
    inherited: bridge.Cache = field(default_factory=dict)  # the configs that an earlier call left

    @property
    def is_hardware(self) -> bool:
        return self.device.type == "cuda"

    def emulating(self, **choices: Any) -> "Platform":
        return replace(self, emulation=replace(self.emulation, **choices))

    def tuning(
        self, pick: int = 0, *, first_call: bool = False, records: bool = False
    ) -> bridge.Tuning:
        """Every run of a trial gets its tuning here, so that all of them use the same configs."""
        return bridge.Tuning(pick, first_call, records, self.pinned, self.inherited)

    def gpu_for(self, op: Op) -> str | None:
        return None if op.devices == ("cpu",) else self.gpu

    def host(self, op: Op) -> contextlib.AbstractContextManager[Any]:
        """The setting in which to call any of the user's code."""
        if self.device.type == "cuda" or self.gpu_for(op) is None:
            return contextlib.nullcontext()
        return bridge.impersonate(self.gpu, self.tuning())

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def context_lost(self, error: BaseException) -> isolation.Lost | None:
        """Call this when a kernel has raised. A lost CUDA context counts as a crash.

        A worker ends here, since nothing more can run in it. Elsewhere this says what happened.
        """
        try:
            self.synchronize()
        except RuntimeError as cause:
            is_assert = getattr(cause, "error_code", None) == _CUDA_ERROR_ASSERT
            kind = Kind.DEVICE_ASSERT if is_assert else Kind.CRASH
            lost = isolation.Lost(kind, f"the CUDA context is unusable after {describe(error)}")
            isolation.abandon(lost)
            return lost
        return None
