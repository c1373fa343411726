"""The launch mode of an exact run: kernels are widened to float64, and run on shadows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Final
from weakref import WeakSet

import numpy as np
import torch

from kernelgauge.bridge import memory
from kernelgauge.bridge.front_end import CompiledLaunch, KernelCall
from kernelgauge.bridge.modes.emulated import EmulatedSession, PointerArguments
from kernelgauge.bridge.modes.sessions import Launch
from kernelgauge.engines.core.bit_casts import BitCasts
from kernelgauge.engines.core.engine import failures_as_unsupported
from kernelgauge.engines.core.records import Buffer, LaunchOptions, Touched
from kernelgauge.engines.core.sites import Rounded, RoundingSite
from kernelgauge.model.findings import Kind

_SCALAR: Final = RoundingSite(None, "float32", Rounded.KEPT)


@dataclass
class ExactRunHooks:
    """The inputs of an exact run, and the fields in which it records what happened."""

    shadow_of: Callable[[torch.UntypedStorage, torch.dtype], torch.Tensor]
    casts: BitCasts  # with the rounder, if the run has one
    writes: list[tuple[Launch, list[Touched]]] | None = None  # filled, if it is a list
    waived: frozenset[Kind] = frozenset()  # faults after which a launch goes on
    # The storages whose address the kernel's host code asked for.
    addressed: WeakSet[torch.UntypedStorage] = field(default_factory=WeakSet)
    took_address: bool = False
    # The dtype for which a storage has a shadow so far, by its name. It is empty if there is none.
    shadowed_as: Callable[[torch.UntypedStorage], str] = lambda _: ""
    sites: set[RoundingSite] = field(default_factory=set)  # of the kernels that were launched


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

    def scalar_for_host_code(self, value: float) -> float:
        """C++ on the host has no shadows, and may amplify a float's rounding, as `1 - beta` does.

        So a perturbed run gives it the next float32. Any smaller change might be rounded away.
        """
        with np.errstate(all="ignore"):
            nearest = np.float32(value)
            if float(nearest) == value or not np.isfinite(nearest):
                return value
            moved = self._hooks.casts.at_site(_SCALAR, np.array([value])).item()
        if moved in (value, float(nearest)):
            return value
        return float(np.nextafter(nearest, np.float32(np.copysign(np.inf, moved - float(nearest)))))

    def _buffer(self, storage: torch.UntypedStorage) -> Buffer:
        def shadow(dtype: np.dtype) -> np.ndarray:
            with torch._C._DisableTorchDispatch():
                values = self._hooks.shadow_of(storage, getattr(torch, dtype.type.__name__))
                return values.numpy()

        dtype = self._hooks.shadowed_as(storage)
        return replace(memory.buffer_of(storage), fresh=False, shadow=shadow, shadowed_as=dtype)

    def _run(self, call: KernelCall, compiled: CompiledLaunch) -> None:
        hooks, grid = self._hooks, compiled.grid()
        launch = self._describe(call, grid, compiled.constants())
        launch = replace(launch, cuda_arch=compiled.cuda_arch)
        args = compiled.arguments(PointerArguments(self._buffer))
        writes: list[Touched] | None = None
        if hooks.writes is not None:
            writes = []
            hooks.writes.append((launch, writes))
        resolve = memory.AddressResolver(self._buffer)
        options = LaunchOptions(
            audits=False,
            waived=hooks.waived,
            multiprocessors=self.gpu.multiprocessors,
            writes=writes,
        )
        if self.inspector:
            options = self.inspector(launch, compiled.engine, compiled.code, options)
        with failures_as_unsupported():
            hooks.sites |= compiled.engine.run_exactly(
                compiled.code, grid, args, resolve, options, hooks.casts
            )
        self.launches.append(launch)
