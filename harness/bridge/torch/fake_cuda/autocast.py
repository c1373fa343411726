"""CUDA autocast, implemented with CPU autocast."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._library import custom_ops
from torch.amp import GradScaler, autocast_mode

from kernelgauge.bridge.torch.dispatch.tracing import untraced
from kernelgauge.bridge.torch.fake_cuda.patching import Patch

_TO_FLOAT32 = (
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "pow", "softplus"),
    *("log", "log10", "log1p", "log2", "reciprocal", "rsqrt", "softmax", "log_softmax"),
    *("sum", "cumsum", "cumprod", "logsumexp", "norm", "linalg_vector_norm", "renorm", "dist"),
    *("layer_norm", "native_layer_norm", "group_norm", "rms_norm", "cosine_similarity", "pdist"),
)
_TO_AUTOCAST_DTYPE = ("mv", "addmv", "addr", "einsum", "chain_matmul", "linalg_multi_dot")

_real_init = torch.autocast.__init__
_real_scaler_init = GradScaler.__init__


class _Rules:
    """Adds the rules that only CUDA autocast has to CPU autocast, when autocast is first used."""

    def __init__(self) -> None:
        self._library: Any = None

    def add(self) -> None:
        if self._library is not None:
            return
        self._library = torch._C._dispatch_library("IMPL", "aten", "", __file__, 0)
        has_rule = torch._C._dispatch_has_kernel_for_dispatch_key
        for name in (*_TO_FLOAT32, *_TO_AUTOCAST_DTYPE):
            packet = getattr(torch.ops.aten, name)
            for op in (getattr(packet, overload) for overload in packet.overloads()):
                if torch._C._dispatch_has_kernel(op.name()) and has_rule(op.name(), "AutocastCUDA"):
                    if not has_rule(op.name(), "AutocastCPU"):
                        self._library.impl(op.name(), "AutocastCPU", _rule(op, name in _TO_FLOAT32))

    def switch(self, on: bool) -> None:
        if not on and self._library is not None:
            self._library.reset()
            self._library = None


RULES = _Rules()


def _rule(op: Any, widens: bool) -> Callable[..., Any]:
    @untraced
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)):
            if not any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
                dtype = torch.float32 if widens else torch.get_autocast_dtype("cpu")
                args = autocast_mode._cast(args, "cpu", dtype)
            return op(*args, **kwargs)

    return kernel


def _kind(device_type: str) -> str:
    return "cpu" if isinstance(device_type, str) and device_type.startswith("cuda") else device_type


def _get_dtype(device_type: str = "cuda") -> torch.dtype:
    if _kind(device_type) != device_type and torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu")
    return torch.get_autocast_dtype(device_type)


def _set_enabled(*args: Any) -> None:
    torch.set_autocast_enabled(_kind(args[0] if len(args) == 2 else "cuda"), args[-1])


@functools.wraps(_real_init)  # Dynamo reads its signature
def _init(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
    if dtype is None and _kind(device_type) != device_type:
        dtype = _get_dtype()
    RULES.add()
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


def autocast_patches() -> list[Patch]:
    casts = [
        module for module in (autocast_mode, custom_ops, torch.library) if hasattr(module, "_cast")
    ]
    return [
        (torch.autocast, "__init__", _init),
        (GradScaler, "__init__", _scaler_init),
        *((module, "_cast", _casting(module._cast)) for module in casts),
    ]
