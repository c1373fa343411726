"""Call a function with its tensors on a GPU that is not the current one."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from kernelgauge.bridge.torch.fake_cuda.places import Place, place_of, put
from kernelgauge.bridge.torch.fake_cuda.runtime import current_runtime
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind

T = TypeVar("T")


def on_second_fake_gpu(
    call: Callable[[], T],
    inputs: Iterable[torch.Tensor],
    results_of: Callable[[T], dict[str, torch.Tensor]],
) -> T:
    """The session has two GPUs from here on."""
    runtime = current_runtime()
    assert runtime is not None
    runtime.device_count, runtime.current_device = 2, 0
    runtime.watch()
    for tensor in inputs:
        put(tensor, Place.SECOND_GPU)
    result = call()
    for name, tensor in results_of(result).items():
        if place_of(tensor) is Place.GPU and tensor.numel() > 1:
            raise KernelFault(Kind.DEVICE, f"{name} is on cuda:0, the current device")
        if tensor.requires_grad:
            tensor.register_hook(lambda grad: grad if grad is None else put(grad, Place.SECOND_GPU))
    runtime.current_device = 1  # as it is in autograd's thread for that device
    return result
