"""The launch mode in which kernels run on a real GPU."""

import contextlib
from dataclasses import replace
from typing import Any

import torch

from kernelgauge.bridge.front_end import KernelCall
from kernelgauge.bridge.launch_mode import STACK
from kernelgauge.bridge.modes.sessions import Launch, Session
from kernelgauge.bridge.triton.announcements import naming_launches
from kernelgauge.engines.core.records import Grid
from kernelgauge.model.findings import EngineKind


class NativeSession(Session):
    native = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._is_launching = False
        self._listening = contextlib.ExitStack()
        self._listening.enter_context(naming_launches(self._note_direct_launch))

    def close(self) -> None:
        self._listening.close()
        super().close()

    def _note_direct_launch(self, name: str) -> None:
        """Record the launch of a compiled kernel that a library has kept. Its grid is not known."""
        if self._is_launching or STACK[-1:] != [self]:
            return
        launch = Launch(
            name, (0, 0, 0), {}, engine=EngineKind.GPU, is_direct=True, allows_dry_run=True
        )
        self.launches.append(launch)

    def takes_bands(self) -> bool:
        return not torch.cuda.is_current_stream_capturing()

    def launch(self, call: KernelCall) -> Any:
        seen: list[Launch] = []

        def record(grid: Grid, constants: dict[str, Any]) -> None:
            launch = self._describe(call, grid, constants)
            seen.append(replace(launch, engine=EngineKind.GPU, allows_dry_run=True))

        self._is_launching = True
        try:
            result = call.run_on_gpu(record, with_assertions=True)
        finally:
            self._is_launching = False
        self.launches += seen
        return result
