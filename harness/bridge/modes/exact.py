"""The launch mode of an exact run: kernels are widened to float64, and run on shadows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Final
from weakref import WeakSet

import numpy as np
import torch

from kernelgauge.bridge import memory
from kernelgauge.bridge.modes.sessions import EmulatedSession, Launch, PointerArguments
from kernelgauge.bridge.triton import binding
from kernelgauge.bridge.triton.assembly import LaunchCompiler
from kernelgauge.engines import ttir
from kernelgauge.engines.core.bit_casts import BitCasts
from kernelgauge.engines.core.records import Buffer, LaunchOptions, Touched
from kernelgauge.engines.core.sites import RoundingSite
from kernelgauge.engines.ttir import exact
from kernelgauge.model.findings import Kind
from kernelgauge.model.gpus import GridLimits

_WIDENED_KERNELS: Final = 512


@dataclass
class ExactRunHooks:
    """What an exact run is given, and what it leaves."""

    shadow_of: Callable[[torch.UntypedStorage, torch.dtype], torch.Tensor]
    casts: BitCasts  # with the rounder, if the run has one
    writes: list[tuple[Launch, list[Touched]]] | None = None  # filled, if it is a list
    waived: frozenset[Kind] = frozenset()  # faults after which a launch goes on
    # The storages whose address the kernel's host code asked for.
    addressed: WeakSet[torch.UntypedStorage] = field(default_factory=WeakSet)
    took_address: bool = False
    sites: set[RoundingSite] = field(default_factory=set)  # of the kernels that were launched


@lru_cache(_WIDENED_KERNELS)
def _widened(
    text: str, with_sites: bool, limits: GridLimits
) -> tuple[ttir.Kernel, frozenset[RoundingSite]]:
    module = binding.module_of(text)
    sites = exact.widen_module(module, with_sites=with_sites)
    return ttir.Kernel(module, grid_limits=limits), sites


class ExactSession(EmulatedSession):
    """The usual run has looked for races and unwritten memory, so this one does not."""

    def __init__(self, *args: Any, hooks: ExactRunHooks) -> None:
        super().__init__(*args)
        self._hooks = hooks

    def address_of(self, tensor: torch.Tensor) -> int:
        self._hooks.took_address = True
        if (storage := memory.storage_of(tensor)) is not None:
            self._hooks.addressed.add(storage)
        return super().address_of(tensor)

    def _buffer(self, storage: torch.UntypedStorage) -> Buffer:
        def shadow(dtype: np.dtype) -> np.ndarray:
            with torch._C._DisableTorchDispatch():
                values = self._hooks.shadow_of(storage, getattr(torch, dtype.type.__name__))
                return values.numpy()

        return replace(memory.buffer_of(storage), fresh=False, shadow=shadow)

    def _emulate(
        self,
        call: binding.KernelCall,
        named: dict[str, Any],
        specialization: binding.Specialization,
        compiler: LaunchCompiler,
    ) -> None:
        hooks, rounder = self._hooks, self._hooks.casts.rounder
        launch = self._describe(call, named, binding.grid_of(call.grid, named))
        args = binding.flatten(specialization.types, named, PointerArguments(self._buffer))
        writes: list[Touched] | None = None
        if hooks.writes is not None:
            hooks.writes.append((launch, writes := []))
        with binding.emulator_errors_as_unsupported(), exact.running_with(hooks.casts):
            text, limits = specialization.lowered.text, specialization.grid_limits
            kernel, sites = _widened(text, rounder is not None, limits)
            resolve = memory.AddressResolver(self._buffer)
            options = LaunchOptions(
                audits=False,
                waived=hooks.waived,
                multiprocessors=self.gpu.multiprocessors,
                writes=writes,
            )
            ttir.launch(kernel, launch.grid, args, resolve, options)
        hooks.sites |= sites
        self.launches.append(launch)
