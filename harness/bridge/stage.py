"""Enter and leave scenes, with exactly the patches in place that the innermost one needs."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import triton

from kernelgauge.bridge import autocast, cuda_api, placement, torch_api
from kernelgauge.bridge.aten import CudaOnlyOps
from kernelgauge.bridge.callers import dynamo_is_loaded
from kernelgauge.bridge.custom_ops import CudaKernels
from kernelgauge.bridge.driver import Driver
from kernelgauge.bridge.launch_hooks import launch_hooks
from kernelgauge.bridge.patching import Patches, Switch
from kernelgauge.bridge.scene import STACK, Scene

S = TypeVar("S", bound=Scene)


def _dynamo_patches() -> tuple[Patches, Patches]:
    """Those for every scene, and those for the illusion."""
    try:
        from kernelgauge.bridge import dynamo
    except (ImportError, AttributeError) as error:
        # Dynamo's insides change with every release, which must not stop all other checks.
        warnings.warn(
            f"kernelgauge does not know the Dynamo of torch {torch.__version__} ({error}), so "
            "code under torch.compile will see that it runs on a CPU",
            stacklevel=1,
        )
        return Patches([]), Patches([])
    return Patches(dynamo.disguised_modules()), Patches(dynamo.dynamo_illusion())


@functools.wraps(torch.compile)
def _compile(*args: Any, **kwargs: Any) -> Any:
    importlib.import_module("torch._dynamo")
    _stage().set_for(STACK[-1] if STACK else None)
    return torch.compile(*args, **kwargs)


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
        self.always = Patches([*launch_hooks(), *placement.allocating_methods()])
        self.driver = Patches([(triton.runtime.driver, "_active", Driver())])
        self.addresses = Patches(placement.address_watch())
        self.factories_alone = Patches(torch_api.torch_without_illusion(_compile))
        self.illusion = Patches(
            [
                *torch_api.torch_illusion(_compile),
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
        if self.dynamo is None and scene is not None and dynamo_is_loaded():
            self.dynamo = _dynamo_patches()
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
