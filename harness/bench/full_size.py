"""Call a subject once on the inputs that will be timed, in the process that has checked it."""

import gc
from dataclasses import replace
from typing import Final

from kernelgauge import bridge
from kernelgauge.bench.approval import CallSketch, variants_of
from kernelgauge.bench.plan import Cell
from kernelgauge.bench.subjects import Subjects, subjects_of
from kernelgauge.bridge.modes.skipping import TooManyLaunches, skipping_launches
from kernelgauge.generate.build import build_workload
from kernelgauge.model.errors import describe, is_out_of_memory
from kernelgauge.model.op import Op
from kernelgauge.trial.platform import Platform
from kernelgauge.workers import device_lock, isolation

NEEDS_A_GPU: Final = "it launches Triton or CUDA kernels, and there is no GPU"
_OUT_OF_MEMORY: Final = "out of memory"
_PATIENCE_S: Final = 600.0


def call_in_full(op: Op, cell: Cell, subject: str, platform: Platform) -> CallSketch | str:
    """Return the call's sketch, or why there is none. Each autotuner takes its first config."""
    key = f"{cell.key} {subject} in full"
    if lost := isolation.loss_at(key):
        return lost.message
    with device_lock.shared(platform.device):
        outcome = _attempt(op, cell, subject, platform, key)
    if outcome == _OUT_OF_MEMORY and platform.is_hardware:  # Retry with the card to itself.
        gc.collect()
        with device_lock.exclusive(platform.device):
            return _attempt(op, cell, subject, platform, key)
    return outcome


def _attempt(op: Op, cell: Cell, subject: str, platform: Platform, key: str) -> CallSketch | str:
    function, device = subjects_of(op)[subject], platform.device
    with isolation.guard(key, _PATIENCE_S), platform.host(op):
        try:
            shared = Subjects(op, build_workload(op, cell.case(op).params, cell.dtype, device))
            if not platform.is_hardware:  # The emulator would take hours at this size.
                with skipping_launches(device, platform.gpu_for(op), bridge.Tuning(), 0):
                    return shared.sketch(function, device)
            with bridge.session(device) as session:
                first, second = shared.sketch(function, device), shared.sketch(function, device)
        except TooManyLaunches:
            return NEEDS_A_GPU
        except Exception as error:
            platform.context_lost(error)
            return _OUT_OF_MEMORY if is_out_of_memory(error) else f"it raised {describe(error)}"
    erratic = first.varying_in(second)
    return replace(first, variants=variants_of(session.launches), erratic=erratic)
