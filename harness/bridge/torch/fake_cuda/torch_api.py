"""What the top-level `torch` module shows to users' code."""

from typing import Any

import torch
import torch.utils._device

from kernelgauge.bridge.launch_mode import CPU, cuda_is_faked
from kernelgauge.bridge.torch.fake_cuda import (
    autocast,
    cuda_api,
    factories,
    generators,
    placement,
    streams,
)
from kernelgauge.bridge.torch.fake_cuda.patching import Patch, override_attributes

_real_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_real_device_index = getattr(torch._C, "_cuda_getDevice", None)
_real_default_device_init = torch.utils._device.DeviceContext.__init__


def _raw_stream(device: int) -> int:
    return 0 if cuda_is_faked() or _real_raw_stream is None else _real_raw_stream(device)


def _device_index() -> int:
    if cuda_is_faked() or _real_device_index is None:
        return placement.ordinal_of(None)
    return _real_device_index()


def _default_device_init(context: Any, device: Any) -> None:
    _real_default_device_init(context, placement.real_device(device))


def _load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    to_gpu = map_location is None or placement.names_cuda(map_location)
    return torch.load(f, CPU if to_gpu else map_location, *args, **kwargs)


def _get_device_module(device: Any = None) -> Any:
    return torch.get_device_module("cuda" if device is None else device)


def torch_patches() -> list[Patch]:
    for_users = {
        "Generator": generators.Generator,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "load": _load,
        "set_default_device": factories.set_default_device,
        "get_default_device": factories.get_default_device,
        "get_device_module": _get_device_module,
    }
    for_relays_too = {
        **factories.stand_ins(torch),
        **cuda_api.while_faked(torch, autocast.QUERIES),
    }
    return [
        override_attributes(torch, cuda_api.while_faked(torch, for_users), for_relays_too),
        override_attributes(torch.fft, factories.stand_ins(torch.fft, ("fftfreq", "rfftfreq"))),
        (torch._C, "_cuda_getCurrentRawStream", _raw_stream),
        (torch._C, "_cuda_getDevice", _device_index),
        (torch.utils._device.DeviceContext, "__init__", _default_device_init),
    ]


def real_torch_patches() -> list[Patch]:
    """The patches for when CUDA is not faked: unwritten memory is marked on a real GPU too."""
    return [override_attributes(torch, factories.stand_ins(torch, ()))]
