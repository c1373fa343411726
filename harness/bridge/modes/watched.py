"""A launch mode for a user's own run on a GPU: nothing is steered, and a watcher sees launches."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from kernelgauge.bridge.front_end import CompiledLaunch, KernelCall
from kernelgauge.bridge.launch_mode import STACK, LaunchMode
from kernelgauge.bridge.triton.announcements import naming_launches
from kernelgauge.bridge.tuning.tuner import Pick, Tuning
from kernelgauge.bridge.tuning.warm import RealTuner
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.gpus import DEFAULT_GPU, Gpu, find_gpu


class WatchedOnGpu(LaunchMode):
    native = True

    def __init__(self, card: Callable[[], Gpu]) -> None:
        """The `card` is asked for at the first launch, since that starts CUDA."""
        super().__init__(find_gpu(DEFAULT_GPU), False, torch.device("cuda"), Tuning())
        self.tuner = self._real_tuner = RealTuner()
        self._card = card
        self.picks: list[Pick] | None = None  # filled, while it is a list
        self._launching = 0
        self._listening = contextlib.ExitStack()
        self._listening.enter_context(naming_launches(self._note_direct_launch))

    def close(self) -> None:
        self._listening.close()
        super().close()

    def _note_direct_launch(self, name: str) -> None:
        if self.watcher and not self._launching and STACK[-1:] == [self]:
            self.watcher.failed(name, Unsupported("it was launched as a kept compiled kernel"))

    def launch(self, call: KernelCall) -> Any:
        self._launching += 1
        try:
            with self._watching(call):
                return call.run_on_gpu(lambda *_: None, with_assertions=False)
        finally:
            self._launching -= 1

    def _watching(self, call: KernelCall) -> contextlib.AbstractContextManager[None]:
        if call.warmup or self._real_tuner.is_timing:
            return contextlib.nullcontext()
        if self.picks is not None and self._real_tuner.is_running:
            self.picks.append(self._real_tuner.pick_for(call.function, call.kwargs))
        if self.watcher is None:
            return contextlib.nullcontext()
        if torch.cuda.is_current_stream_capturing():
            self.watcher.failed(call.name, Unsupported("it runs in a CUDA graph"))
            return contextlib.nullcontext()
        compiled = self._compiled(call) if self.watcher.reads_code else None
        return self.watcher.around(self, call, compiled)

    def _compiled(self, call: KernelCall) -> CompiledLaunch | None:
        """None if no engine can read the kernel. If it is faulty, the real launch says so."""
        self.gpu = self._card()
        try:
            compiled = call.compile(self.gpu)
            return compiled if compiled.code else None
        except Exception:
            return None
