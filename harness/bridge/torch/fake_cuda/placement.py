"""Where tensors appear to be, and where they really go when they are sent to "cuda"."""

from typing import Any

import torch

from kernelgauge.bridge.launch_mode import CPU, CUDA, cuda_is_faked, current
from kernelgauge.bridge.torch.fake_cuda.callers import Role
from kernelgauge.bridge.torch.fake_cuda.places import Place, place_of, put
from kernelgauge.bridge.torch.fake_cuda.runtime import current_runtime
from kernelgauge.model.errors import NoSuchDevice

_SECOND_CUDA = torch.device("cuda", 1)


def names_cuda(device: Any) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return isinstance(device, int) and not isinstance(device, bool)


def real_device(device: Any) -> Any:
    """The device that really holds "cuda" tensors. Any other device is returned unchanged."""
    if not (cuda_is_faked() and names_cuda(device)):
        return device
    ordinal_of(device)
    return current().device


def ordinal_of(device: Any) -> int:
    """The index of the GPU that a device or a tensor names. Anything else is the current one."""
    runtime = current_runtime()
    now, count = (runtime.current_device, runtime.device_count) if runtime else (0, 1)
    if isinstance(device, torch.Tensor):
        return int(count > 1 and place_of(device) is Place.SECOND_GPU) if on_gpu(device) else now
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    if not isinstance(index, int) or index < 0:
        return now
    if index >= count:
        raise NoSuchDevice(f"it uses cuda:{index}, and the emulated machine has one GPU")
    return index


def host_is_apart() -> bool:
    runtime = current_runtime()
    return runtime is not None and runtime.keeps_host_apart


def settle(tensor: torch.Tensor, place: Place) -> torch.Tensor:
    """Give the tensor a place, and start to pass that on to whatever is computed from it."""
    runtime = current_runtime()
    if runtime and (place is Place.SECOND_GPU or (place.is_host and runtime.keeps_host_apart)):
        runtime.watch()
    return put(tensor, place)


def on_host(tensor: torch.Tensor) -> bool:
    return place_of(tensor).is_host


def on_gpu(tensor: torch.Tensor) -> bool:
    if tensor.device not in (CPU, current().device):
        return False
    place = place_of(tensor)
    return not place.is_host or (place is not Place.HOST and not host_is_apart())


def apparent_device(tensor: torch.Tensor) -> torch.device:
    if not on_gpu(tensor):
        return tensor.device
    return _SECOND_CUDA if place_of(tensor) is Place.SECOND_GPU and ordinal_of(tensor) else CUDA


def names_host(device: Any, role: Role) -> bool:
    """Whether `device` means the host. Torch's own modules also pass the CPU to mean the GPU."""
    return device == "cpu" or (device == CPU and role is Role.USER and host_is_apart())
