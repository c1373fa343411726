"""A launch as the fake GPU's runtime sees it: its tensors' devices, and what it touches."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch

from kernelgauge.bridge.torch.fake_cuda.places import ON_GPUS, Place, place_of
from kernelgauge.bridge.torch.fake_cuda.runtime import Runtime
from kernelgauge.bridge.torch.fake_cuda.timeline import MemoryUse
from kernelgauge.engines.core.records import LaunchOptions, Touched
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind
from kernelgauge.model.places import users_line


class HostPointer(KernelFault, ValueError):
    """Triton raises ValueError for this."""


def misplaced(
    runtime: Runtime, kernel: str, tensors: Mapping[str, torch.Tensor]
) -> KernelFault | None:
    for name, tensor in tensors.items():
        place = place_of(tensor)
        if place is Place.PINNED or not tensor.numel():
            continue
        if place.is_host and runtime.keeps_host_apart:
            message = (
                f"{name} of {kernel} is a CPU tensor, which Triton cannot access. Make it with "
                "`device=`, or move it"
            )
            return HostPointer(Kind.DEVICE, message, users_line(), argument=name)
        if runtime.device_count > 1 and place is not (current := ON_GPUS[runtime.current_device]):
            message = (
                f"{kernel} is launched on the current device, {current.value}, but {name} is on "
                f"{place.value}. Launch it inside `with torch.cuda.device(...)`"
            )
            return KernelFault(Kind.DEVICE, message, users_line(), argument=name)
    return None


def _mark(touched: Touched, mask: np.ndarray) -> None:
    size = touched.itemsize
    mask[(touched.starts[:, None] * size + np.arange(touched.length * size)).ravel()] = True


def uses_of(
    options: LaunchOptions, storages: Mapping[int, torch.UntypedStorage]
) -> Iterator[MemoryUse]:
    for log, writes in ((options.reads, False), (options.writes, True)):
        for touched in log or ():
            if (storage := storages.get(touched.address)) is not None:
                yield MemoryUse(
                    storage, partial(_mark, touched), writes, touched.is_atomic, touched.source
                )
