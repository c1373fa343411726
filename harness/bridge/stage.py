"""Enter and leave scenes, with exactly the patches in place that the innermost one needs."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.utils._device
import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from kernelgauge.bridge import autocast, cuda_api, placement, streams
from kernelgauge.bridge.aten import CudaOnlyOps
from kernelgauge.bridge.callers import untraced
from kernelgauge.bridge.custom_ops import CudaKernels
from kernelgauge.bridge.driver import Driver
from kernelgauge.bridge.patching import Patch, Patches, Switch, disguise
from kernelgauge.bridge.scene import STACK, Call, Scene, current
from kernelgauge.model.errors import UsageError

S = TypeVar("S", bound=Scene)

_INTERPRETER_SET = (
    "TRITON_INTERPRET is set, so kernels would run in Triton's interpreter, unchecked: unset it"
)

_real_run = JITFunction.run
_real_autotuned_run = Autotuner.run
_real_default_device_init = torch.utils._device.DeviceContext.__init__


@untraced
def _run(function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    if not STACK:  # someone kept `kernel.run`
        return _real_run(function, *args, grid=grid, warmup=warmup, **kwargs)
    return STACK[-1].launch(Call(function, grid, args, kwargs, warmup))


@untraced
def _autotuned_run(autotuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not STACK:
        return _real_autotuned_run(autotuner, *args, **kwargs)
    return STACK[-1].tuner.run(autotuner, args, kwargs)


def _interpreted_run(*args: Any, **kwargs: Any) -> None:
    raise UsageError(_INTERPRETER_SET)


def _default_device_init(context: Any, device: Any) -> None:
    _real_default_device_init(context, placement.real_device(device))


def _load(*args: Any, map_location: Any = None, **kwargs: Any) -> Any:
    if len(args) == 1:
        kwargs["map_location"] = placement.real_device(map_location) or current().device
    else:
        args = (args[0], placement.real_device(args[1]), *args[2:])
    return torch.load(*args, **kwargs)


def _get_device_module(device: Any = None) -> Any:
    return torch.get_device_module("cuda" if device is None else device)


def _dynamo_is_loaded() -> bool:
    """Importing it takes seconds, so its patches wait until someone else has done that."""
    return hasattr(sys.modules.get("torch._dynamo"), "reset")


@functools.wraps(torch.compile)
def _compile(*args: Any, **kwargs: Any) -> Any:
    importlib.import_module("torch._dynamo")
    _stage().set_for(STACK[-1] if STACK else None)
    return torch.compile(*args, **kwargs)


def _torch_illusion() -> list[Patch]:
    for_users = {
        "Generator": cuda_api.Generator,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "load": _load,
        "set_default_device": placement.set_default_device,
        "get_default_device": placement.get_default_device,
        "get_device_module": _get_device_module,
    }
    for_relays_too = {
        **placement.factories(torch),
        **cuda_api.while_pretending(torch, autocast.QUERIES),
        "compile": _compile,
    }
    return [
        disguise(torch, cuda_api.while_pretending(torch, for_users), for_relays_too),
        disguise(torch.fft, placement.factories(torch.fft, ("fftfreq", "rfftfreq"))),
        (torch.utils._device.DeviceContext, "__init__", _default_device_init),
    ]


class _GraphsApart:
    """Keeps what `torch.compile` traced under the illusion apart from what it traced outside.

    Every graph is guarded on the warn-only flag, which means nothing while determinism is off.
    """

    def __init__(self) -> None:
        self._on = False

    def switch(self, on: bool) -> None:
        if on != self._on and not torch.are_deterministic_algorithms_enabled():
            torch._C._set_deterministic_algorithms(False, warn_only=on)
        self._on = on


class _Stage:
    def __init__(self) -> None:
        if not isinstance(triton.language.sum, JITFunction):
            raise UsageError(_INTERPRETER_SET)
        self.always = Patches(
            [
                (JITFunction, "run", _run),
                (Autotuner, "run", _autotuned_run),
                (InterpretedFunction, "run", _interpreted_run),
                *placement.allocating_methods(),
            ]
        )
        self.driver = Patches([(triton.runtime.driver, "_active", Driver())])
        self.addresses = Patches(placement.address_watch())
        self.factories_alone = Patches(
            [disguise(torch, {**placement.factories(torch, ()), "compile": _compile})]
        )
        self.illusion = Patches(
            [
                *_torch_illusion(),
                *placement.tensor_illusion(),
                *cuda_api.cuda_illusion(),
                *autocast.autocast_illusion(),
            ]
        )
        self.nvidia = Patches(cuda_api.version_illusion(amd=False))
        self.amd = Patches(cuda_api.version_illusion(amd=True))
        self.cuda_kernels = CudaKernels()
        self.cuda_only_ops = CudaOnlyOps()
        self.graphs_apart = _GraphsApart()
        self.dynamo: tuple[Patches, Patches] | None = None

    def set_for(self, scene: Scene | None) -> None:
        pretends = scene is not None and scene.pretends
        amd = scene is not None and scene.gpu.amd_arch is not None
        wanted: dict[Switch, bool] = {
            self.always: scene is not None,
            self.driver: scene is not None and not scene.native,
            self.addresses: scene is not None and scene.watches_addresses,
            self.factories_alone: scene is not None and not pretends,
            self.illusion: pretends,
            self.nvidia: pretends and not amd,
            self.amd: pretends and amd,
            self.cuda_kernels: pretends,
            self.cuda_only_ops: pretends,
            self.graphs_apart: pretends,
            autocast.RULES: pretends,
        }
        if self.dynamo is None and scene is not None and _dynamo_is_loaded():
            from kernelgauge.bridge import dynamo

            self.dynamo = Patches(dynamo.disguised_modules()), Patches(dynamo.dynamo_illusion())
        if self.dynamo is not None:
            wanted.update(zip(self.dynamo, (scene is not None, pretends), strict=True))
        for on in (False, True):  # off first: some groups patch the same attribute
            for group, wants in wanted.items():
                if wants == on:
                    group.switch(on)


_stage = functools.cache(_Stage)


@contextlib.contextmanager
def playing(scene: S) -> Iterator[S]:
    stage = _stage()
    STACK.append(scene)
    try:
        stage.set_for(scene)
        yield scene
    finally:
        scene.tuner.restore()
        STACK.remove(scene)
        stage.set_for(STACK[-1] if STACK else None)
