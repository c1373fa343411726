"""CUDA autocast, played by the CPU's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._library import custom_ops
from torch.amp import GradScaler, autocast_mode

from kernelgauge.bridge.patching import Patch

_real_init = torch.autocast.__init__
_real_scaler_init = GradScaler.__init__


def _kind(device_type: str) -> str:
    return "cpu" if isinstance(device_type, str) and device_type.startswith("cuda") else device_type


def _get_dtype(device_type: str = "cuda") -> torch.dtype:
    if _kind(device_type) != device_type and torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu")
    return torch.get_autocast_dtype(device_type)


def _set_enabled(*args: Any) -> None:
    device_type, enabled = args if len(args) == 2 else ("cuda", *args)
    torch.set_autocast_enabled(_kind(device_type), enabled)


@functools.wraps(_real_init)  # Dynamo reads its signature
def _init(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
    if dtype is None and _kind(device_type) != device_type:
        dtype = _get_dtype()
    _real_init(self, _kind(device_type), dtype, *args, **kwargs)


def _scaler_init(self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
    _real_scaler_init(self, _kind(device), *args, **kwargs)


def _casting(real: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, device_type, dtype: real(value, _kind(device_type), dtype)


# Attributes of `torch`, for users and for the decorators in `torch.amp`.
QUERIES: dict[str, Any] = {
    "is_autocast_enabled": lambda device_type="cuda": torch.is_autocast_enabled(_kind(device_type)),
    "get_autocast_dtype": _get_dtype,
    "get_autocast_gpu_dtype": _get_dtype,
    "set_autocast_enabled": _set_enabled,
}


def autocast_illusion() -> list[Patch]:
    casts = [
        module for module in (autocast_mode, custom_ops, torch.library) if hasattr(module, "_cast")
    ]
    return [
        (torch.autocast, "__init__", _init),
        (GradScaler, "__init__", _scaler_init),
        *((module, "_cast", _casting(module._cast)) for module in casts),
    ]
