"""Torch's tensor factories, as users' code sees them."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._device import DeviceContext

from kernelgauge.bridge.launch_mode import CUDA, STACK, current
from kernelgauge.bridge.torch.dispatch.tracing import untraced
from kernelgauge.bridge.torch.fake_cuda.callers import Role, caller_role
from kernelgauge.bridge.torch.fake_cuda.patching import Patch, on_tensors
from kernelgauge.bridge.torch.fake_cuda.placement import (
    host_is_apart,
    names_cuda,
    names_host,
    on_host,
    ordinal_of,
    real_device,
    settle,
)
from kernelgauge.bridge.torch.fake_cuda.places import ON_GPUS, Place
from kernelgauge.bridge.torch.fake_cuda.runtime import current_runtime
from kernelgauge.bridge.torch.fake_cuda.streams import host_waits
from kernelgauge.bridge.torch.fake_cuda.tensor_api import BLOCKING_UPLOAD, move

_UNWRITTEN_FACTORIES = ("empty", "empty_like", "empty_strided", "empty_permuted")
_FACTORIES = (
    *("zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "eye"),
    *("rand", "randn", "randint", "randperm", "normal", "rand_like", "randn_like", "randint_like"),
    *("tensor", "as_tensor", "asarray", "scalar_tensor", "from_numpy"),
    *("arange", "range", "linspace", "logspace", "tril_indices", "triu_indices"),
    *("bartlett_window", "blackman_window", "hamming_window", "hann_window", "kaiser_window"),
    *("sparse_coo_tensor", "sparse_compressed_tensor", "sparse_csr_tensor", "sparse_csc_tensor"),
    *("sparse_bsr_tensor", "sparse_bsc_tensor"),
)
_UNWRITTEN_METHODS = ("new_empty", "new_empty_strided")
_METHODS = ("new_zeros", "new_ones", "new_full", "new_tensor")
_UPLOADS = (torch.tensor, torch.as_tensor, torch.asarray)


_PROCESS = SimpleNamespace(defaults_to_gpu=False)


def _any_on_gpu(values: tuple[Any, ...]) -> bool:
    return any(isinstance(value, torch.Tensor) and not on_host(value) for value in values)


def _defaults_to_gpu() -> bool:
    for mode in reversed(torch.overrides._get_current_function_mode_stack()):
        if isinstance(mode, DeviceContext):
            return mode.device == current().device
    return _PROCESS.defaults_to_gpu or any(mode.defaults_to_gpu for mode in STACK)


def set_default_device(device: Any) -> None:
    """A default of "cuda" ends with its session, but one that is set at import stays.

    Torch is not told of it, since the tensors go to the CPU anyway.
    """
    (current() if current_runtime() else _PROCESS).defaults_to_gpu = names_cuda(device)
    torch.set_default_device(None if names_cuda(device) else device)


def get_default_device() -> torch.device:
    return CUDA if _defaults_to_gpu() else torch.get_default_device()


def _factory(real: Callable[..., Any], writes: bool, derives: bool) -> Callable[..., Any]:
    """Wrap one of torch's tensor factories, so that it allocates through the launch mode.

    `writes` says that it initialises its result. `derives` says that, with no `device`, the result
    goes on the device of the first argument.
    """

    @functools.wraps(real)
    @untraced
    def factory(*args: Any, **kwargs: Any) -> Any:
        if not STACK:
            return real(*args, **kwargs)
        mode, device = STACK[-1], kwargs.get("device")
        pinned = kwargs.get("pin_memory")
        if mode.fakes_cuda:
            if device is not None:
                kwargs["device"] = real_device(device)
            if pinned:
                kwargs["pin_memory"] = False
            if real in _UPLOADS and names_cuda(device) and not _any_on_gpu(args[:1]):
                host_waits(BLOCKING_UPLOAD)
        tensor = mode.allocate(real, args, kwargs)
        if "out" in kwargs or not isinstance(tensor, torch.Tensor):  # such as an FX proxy
            return tensor
        if not writes:
            mode.left_unwritten(tensor)
        if not mode.fakes_cuda:
            return tensor
        if names_cuda(device):
            is_given = bool(args) and isinstance(args[0], torch.Tensor) and tensor is args[0]
            return move(tensor, device) if is_given else settle(tensor, ON_GPUS[ordinal_of(device)])
        if derives and (device is None or not host_is_apart() or real in _UPLOADS):
            is_data = real in _UPLOADS and args and not isinstance(args[0], torch.Tensor)
            if not (is_data and host_is_apart()):
                return tensor
        if names_host(device, caller_role()) or (device is None and not _defaults_to_gpu()):
            return settle(tensor, Place.PINNED if pinned else Place.UNPLACED)
        return settle(tensor, ON_GPUS[ordinal_of(None)]) if device is None else tensor

    factory.__qualname__ = real.__name__  # which is how pickle finds it
    return factory


def stand_ins(module: Any, written: tuple[str, ...] = _FACTORIES) -> dict[str, Any]:
    derived = ("_like", "as_tensor", "asarray", "normal")
    return {
        name: _factory(getattr(module, name), name in written, name.endswith(derived))
        for name in (*written, *_UNWRITTEN_FACTORIES)
        if hasattr(module, name)
    }


def allocating_methods() -> list[Patch]:
    methods = {
        name: _factory(getattr(torch.Tensor, name), name in _METHODS, derives=True)
        for name in (*_METHODS, *_UNWRITTEN_METHODS)
    }
    return on_tensors(methods, Role.RELAY)
