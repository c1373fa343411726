"""The context managers through which the rest of the harness enters a launch mode."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from kernelgauge.bridge.launch_mode import CPU, META, STACK, cuda_is_faked
from kernelgauge.bridge.modes.activation import activate
from kernelgauge.bridge.modes.dry import DryRun, Observer, Stubbed
from kernelgauge.bridge.modes.emulated import EmulatedSession, Emulation
from kernelgauge.bridge.modes.exact import ExactRunHooks, ExactSession
from kernelgauge.bridge.modes.mirror import MirroredSession
from kernelgauge.bridge.modes.mixed import MixedTensors
from kernelgauge.bridge.modes.native import NativeSession
from kernelgauge.bridge.modes.sessions import Session
from kernelgauge.bridge.torch.fake_cuda.cuda_api import CUDA_MODULE
from kernelgauge.bridge.tuning.tuner import Tuning
from kernelgauge.model.gpus import DEFAULT_GPU, find_gpu
from kernelgauge.model.options import waivers

_FIRST_CONFIG = Tuning()
_LENIENT = Emulation()


def session(
    device: str | torch.device,
    gpu: str | None = DEFAULT_GPU,
    tuning: Tuning = _FIRST_CONFIG,
    emulation: Emulation = _LENIENT,
) -> AbstractContextManager[Session]:
    """Run and record launches: emulated on "cpu", real on "cuda".

    With `gpu=None`, host code is not told that it has a GPU.
    """
    device, target = torch.device(device), find_gpu(gpu or DEFAULT_GPU)
    if device.type == "cpu":
        return activate(EmulatedSession(target, gpu is not None, CPU, tuning, emulation=emulation))
    if emulation.mirrors:
        return activate(MirroredSession(target, False, device, tuning, waived=emulation.waived))
    return activate(NativeSession(target, False, device, tuning))


def exact_session(
    gpu: str | None, tuning: Tuning, hooks: ExactRunHooks
) -> AbstractContextManager[Session]:
    """Like `session` on "cpu", but launches run in float64 on the shadows that `hooks` gives."""
    target = find_gpu(gpu or DEFAULT_GPU)
    return activate(ExactSession(target, gpu is not None, CPU, tuning, hooks=hooks))


def users_session(gpu: str, emulation: Emulation) -> EmulatedSession:
    """The mode of `kg.emulate`. It keeps no launches, since a user's run may make any number."""
    # If an op's own code calls this during a trial, its launches keep that trial's configs.
    outer = STACK[-1].tuner.tuning if STACK else _FIRST_CONFIG
    cold = outer.for_inner_mode(first_call=True)
    mode = EmulatedSession(
        find_gpu(gpu), True, CPU, cold, emulation=emulation, keeps_launches=False
    )
    mode.watcher = STACK[-1].watcher if STACK else None
    return mode


@contextlib.contextmanager
def emulate(
    gpu: str = DEFAULT_GPU, *, exact_dot: bool = False, waive: Mapping[str, str] | None = None
) -> Iterator[None]:
    """Run code written for CUDA on the CPU, as if on `gpu`, such as "h100" or "a100".

    Triton kernels, and those of CUDA extensions that are built in here, run in the emulator with
    all checks on. A fault raises, unless `waive` gives a reason for its kind. With `exact_dot`,
    every `tl.dot` has that card's own bits. A check that had to be off, a waived fault and one that
    a library swallowed are reported as warnings. Leaving restores torch and Triton.
    """
    mode = users_session(gpu, Emulation(exact_dot=exact_dot, waived=waivers(waive or {})))
    with activate(mode):
        yield
    caught = mode.problem and mode.problem.__traceback__
    if caught and caught.tb_frame.f_globals is not sys._getframe(2).f_globals:  # not by the caller
        mode.note(f"{caught.tb_frame.f_code.co_filename} caught this fault: {mode.problem}")
    for sentence in mode.remarks:
        warnings.warn(f"kernelgauge: {sentence}", stacklevel=3)


@contextlib.contextmanager
def default_device(device: torch.device) -> Iterator[None]:
    """Plain torch calls make their tensors on the GPU, whether that is real or fake."""
    if device.type == "cuda":
        with device:
            yield
    elif device.type == "cpu" and STACK:
        mode = STACK[-1]
        before, mode.defaults_to_gpu = mode.defaults_to_gpu, True
        try:
            yield
        finally:
            mode.defaults_to_gpu = before
    else:
        yield


def cuda_module() -> Any:
    """`torch.cuda` as users' code sees it."""
    return CUDA_MODULE if cuda_is_faked() else torch.cuda


def impersonate(
    gpu: str = DEFAULT_GPU, tuning: Tuning = _FIRST_CONFIG
) -> AbstractContextManager[object]:
    """Fake CUDA for imports, builders and references. Launches are not recorded."""
    if STACK and isinstance(STACK[-1], DryRun):
        return contextlib.nullcontext()
    return activate(EmulatedSession(find_gpu(gpu), True, CPU, tuning, keeps_launches=False))


@contextlib.contextmanager
def dry_run(
    gpu: str = DEFAULT_GPU, tuning: Tuning = _FIRST_CONFIG, observer: Observer | None = None
) -> Iterator[DryRun]:
    """Record launches on meta tensors, and run none. Those shown to an observer are not kept."""
    with activate(DryRun(find_gpu(gpu), tuning, observer)) as mode, MixedTensors(mode):
        yield mode


def stubbed(
    gpu: str = DEFAULT_GPU, device: str | torch.device = META
) -> AbstractContextManager[object]:
    """Launches bind and specialise, then do nothing. Users' "cuda" tensors go to `device`."""
    device = torch.device(device)
    return activate(Stubbed(find_gpu(gpu), device.type != "cuda", device, _FIRST_CONFIG))
