"""The launch mode that a traced process stays in: a fake GPU, or a real one that is watched."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Final

import torch

from kernelgauge.bridge.front_end import CompiledLaunch, KernelCall
from kernelgauge.bridge.launch_mode import STACK, LaunchMode, LaunchWatcher
from kernelgauge.bridge.modes.activation import activate
from kernelgauge.bridge.modes.contexts import users_session
from kernelgauge.bridge.modes.emulated import Emulation
from kernelgauge.bridge.modes.watched import WatchedOnGpu
from kernelgauge.model.gpus import Gpu, find_gpu, most_like
from kernelgauge.model.options import WAIVABLE
from kernelgauge.trace.plan import TracePlan
from kernelgauge.workers.devices import arch_of, resolve_device

_AS_ON_A_GPU: Final = dict.fromkeys(WAIVABLE, "this launch is not judged")


@functools.cache
def _card() -> Gpu:
    return find_gpu(most_like(arch_of("cuda")))


class RunWatcher(LaunchWatcher):
    """It judges no launch, so the fake GPU goes on after the faults that a real one survives."""

    reads_code = False

    def entered(self, plan: TracePlan) -> contextlib.AbstractContextManager[LaunchMode]:
        """This starts no CUDA context, so the process may still fork."""
        self.mode: LaunchMode
        if plan.device != "cpu" and torch.cuda.device_count():
            self.mode = WatchedOnGpu(_card)
        else:
            resolve_device("cuda" if plan.device == "cuda" else "cpu")
            self.mode = users_session(plan.gpu, Emulation())
        self.mode.watcher = self
        return activate(self.mode)

    def at_exit(self) -> None:
        """Report what went round the calls that were watched."""

    def is_in_the_run(self) -> bool:
        """A script may have launch modes of its own, such as those of `kg.assert_matches`."""
        return bool(STACK) and STACK[-1].watcher is self

    @contextlib.contextmanager
    def around(
        self, mode: LaunchMode, call: KernelCall, compiled: CompiledLaunch | None
    ) -> Iterator[None]:
        if mode is not self.mode:  # The script's own `kg.emulate` raises as it always does.
            yield
            return
        mode.waived = _AS_ON_A_GPU
        try:
            yield
        finally:
            mode.waived = {}
            mode.waived_faults.clear()
            mode.gaps.clear()
