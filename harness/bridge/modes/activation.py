"""Enter and leave launch modes, applying exactly the patches that the innermost one needs."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Iterator
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, TypeVar

import torch

from kernelgauge.bridge.cuda.build.hooks import BuildHooks
from kernelgauge.bridge.cuda.on_demand import RuntimeOnDemand
from kernelgauge.bridge.cuda.prebuilt import prebuilt_patches
from kernelgauge.bridge.launch_mode import STACK, LaunchMode
from kernelgauge.bridge.torch.autograd_thread import engine_patches
from kernelgauge.bridge.torch.dispatch.tracing import dynamo_is_loaded
from kernelgauge.bridge.torch.fake_cuda import autocast, cuda_api, factories, tensor_api, torch_api
from kernelgauge.bridge.torch.fake_cuda.aten import CudaOnlyOps
from kernelgauge.bridge.torch.fake_cuda.collectives import collective_patches
from kernelgauge.bridge.torch.fake_cuda.custom_ops import CudaKernels
from kernelgauge.bridge.torch.fake_cuda.patching import Patches, Switch
from kernelgauge.bridge.triton.binary_cache import COMPLETE_KEY
from kernelgauge.bridge.triton.driver import driver_patches
from kernelgauge.bridge.triton.hooks import launch_hooks

S = TypeVar("S", bound=LaunchMode)


def _dynamo_patches() -> tuple[Patches, Patches]:
    """The Dynamo patches for every launch mode, and those that apply only while CUDA is faked."""
    try:
        from kernelgauge.bridge.torch.fake_cuda import dynamo
    except (ImportError, AttributeError) as error:
        # Dynamo's insides change with every release, which must not stop all other checks.
        warnings.warn(
            f"kernelgauge does not know the Dynamo of torch {torch.__version__} ({error}), so "
            "code under torch.compile will see that it runs on a CPU",
            stacklevel=1,
        )
        return Patches([]), Patches([])
    return Patches(dynamo.module_patches()), Patches(dynamo.dynamo_patches())


class _DynamoWatch(MetaPathFinder):
    """Applies the Dynamo patches as soon as someone imports Dynamo inside a launch mode."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch._dynamo" else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch_groups().set_for(STACK[-1] if STACK else None)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


class _SeparateGraphCache:
    """Stops `torch.compile` from sharing graphs between fake CUDA and the real devices.

    Dynamo guards every graph on the warn-only flag of deterministic algorithms. The flag has no
    other effect while determinism is off, so setting it gives fake CUDA its own graphs.
    """

    def __init__(self) -> None:
        self._on = False

    def switch(self, on: bool) -> None:
        if on != self._on and not torch.are_deterministic_algorithms_enabled():
            torch._C._set_deterministic_algorithms(False, warn_only=on)
        self._on = on


class _PatchGroups:
    """Every group of patches, each switched on only while the current launch mode needs it."""

    def __init__(self) -> None:
        hooks = launch_hooks(_suspended)
        self.always = Patches([*hooks, COMPLETE_KEY, *factories.allocating_methods()])
        self.driver = Patches(driver_patches())
        self.autograd_thread = Patches(engine_patches())
        self.addresses = Patches(tensor_api.address_watch())
        self.factories_alone = Patches(torch_api.real_torch_patches())
        self.fake_cuda = Patches(
            [
                *torch_api.torch_patches(),
                *tensor_api.tensor_patches(),
                *cuda_api.cuda_patches(),
                *autocast.autocast_patches(),
                *collective_patches(),
                *prebuilt_patches(),
            ]
        )
        self.nvidia = Patches(cuda_api.version_patches(amd=False))
        self.amd = Patches(cuda_api.version_patches(amd=True))
        self.cuda_kernels = CudaKernels()
        self.cuda_only_ops = CudaOnlyOps()
        self.cuda_builds = BuildHooks(RuntimeOnDemand())
        self.separate_graphs = _SeparateGraphCache()
        self.dynamo: tuple[Patches, Patches] | None = None
        sys.meta_path.insert(0, _DynamoWatch())

    def set_for(self, mode: LaunchMode | None) -> None:
        fakes_cuda = mode is not None and mode.fakes_cuda
        amd = mode is not None and mode.gpu.is_amd
        wanted: dict[Switch, bool] = {
            self.always: mode is not None,
            self.driver: mode is not None and not mode.native,
            self.autograd_thread: mode is not None and mode.device.type != "cuda",
            self.addresses: mode is not None and mode.watches_addresses,
            self.factories_alone: mode is not None and not fakes_cuda,
            self.fake_cuda: fakes_cuda,
            self.nvidia: fakes_cuda and not amd,
            self.amd: fakes_cuda and amd,
            self.cuda_kernels: fakes_cuda,
            self.cuda_only_ops: fakes_cuda,
            self.cuda_builds: fakes_cuda,
            self.separate_graphs: fakes_cuda,
            autocast.RULES: fakes_cuda,
        }
        if self.dynamo is None and mode is not None and dynamo_is_loaded():
            self.dynamo = _dynamo_patches()
        if self.dynamo is not None:
            wanted.update(zip(self.dynamo, (mode is not None, fakes_cuda), strict=True))
        for on in (False, True):  # off first: some groups patch the same attribute
            for group, wants in wanted.items():
                if wants == on:
                    group.switch(on)


_patch_groups = functools.cache(_PatchGroups)


@contextlib.contextmanager
def _suspended() -> Iterator[None]:
    modes = STACK[:]
    STACK.clear()
    try:
        _patch_groups().set_for(None)
        yield
    finally:
        STACK[:] = modes
        _patch_groups().set_for(STACK[-1] if STACK else None)


@contextlib.contextmanager
def activate(mode: S) -> Iterator[S]:
    groups = _patch_groups()
    STACK.append(mode)
    try:
        groups.set_for(mode)
        yield mode
    finally:
        mode.close()
        STACK.remove(mode)
        groups.set_for(STACK[-1] if STACK else None)
