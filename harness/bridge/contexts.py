"""The context managers through which the rest of the harness enters a scene."""

import contextlib
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from kernelgauge.bridge import binding
from kernelgauge.bridge.autotune import Tuning
from kernelgauge.bridge.dry import DryRun, Observer, Stubbed
from kernelgauge.bridge.gpus import DEFAULT_GPU, find_gpu
from kernelgauge.bridge.mixed import MixedTensors
from kernelgauge.bridge.scene import CPU, META, STACK, Call
from kernelgauge.bridge.sessions import EmulatedSession, NativeSession, Session
from kernelgauge.bridge.stage import playing

_FIRST_CONFIG = Tuning()
COLD = Tuning(first_call=True)


def session(
    device: str | torch.device, gpu: str | None = DEFAULT_GPU, tuning: Tuning = _FIRST_CONFIG
) -> AbstractContextManager[Session]:
    """Run and record launches: emulated on "cpu", real on "cuda".

    With `gpu=None`, host code is not told that it has a GPU.
    """
    device, target = torch.device(device), find_gpu(gpu or DEFAULT_GPU, emulated=True)
    if device.type == "cpu":
        return playing(EmulatedSession(target, gpu is not None, CPU, tuning))
    return playing(NativeSession(target, False, device, tuning))


@contextlib.contextmanager
def emulate(gpu: str = DEFAULT_GPU) -> Iterator[None]:
    """Run code written for CUDA on the CPU, as if on `gpu` ("h100" or "a100").

    Triton launches run in the emulator with all checks on, and a fault raises. A check that had
    to be off is reported as a warning. Leaving restores torch and Triton.
    """
    scene = EmulatedSession(find_gpu(gpu, emulated=True), True, CPU, COLD, keeps_launches=False)
    with playing(scene):
        yield
    for sentence in scene.notes:
        warnings.warn(f"kernelgauge: {sentence}", stacklevel=3)


def impersonate(gpu: str = DEFAULT_GPU) -> AbstractContextManager[object]:
    """The illusion of a GPU, for imports, builders and references. Launches go unrecorded."""
    if STACK and isinstance(STACK[-1], DryRun):
        return contextlib.nullcontext()
    return playing(EmulatedSession(find_gpu(gpu), True, CPU, _FIRST_CONFIG, keeps_launches=False))


@contextlib.contextmanager
def dry_run(
    gpu: str = DEFAULT_GPU, tuning: Tuning = _FIRST_CONFIG, observer: Observer | None = None
) -> Iterator[DryRun]:
    """Record launches on meta tensors, and run none. Those shown to an observer are not kept."""
    with playing(DryRun(find_gpu(gpu), tuning, observer)) as scene, MixedTensors(scene):
        yield scene


def stubbed(
    gpu: str = DEFAULT_GPU, device: str | torch.device = META
) -> AbstractContextManager[object]:
    """Launches bind and specialise, then do nothing. Users' "cuda" tensors go to `device`."""
    device = torch.device(device)
    return playing(Stubbed(find_gpu(gpu), device.type != "cuda", device, _FIRST_CONFIG))


def ttir_text(function: Any, /, *args: Any, **kwargs: Any) -> str:
    """The generic-form TTIR that a launch of a `@triton.jit` function would run."""
    with impersonate():
        call = Call(function, None, args, kwargs, warmup=True)
        return binding.bind(call, find_gpu(DEFAULT_GPU))[1].lowered.text
