"""Operators that cancel inside. Noise on their results would miss that, so they are taken apart."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Final

import torch

from kernelgauge.bridge.torch.dispatch.operators import decomposition, flat, operator

_AS_TORCH_HAS_THEM: Final = frozenset(
    {
        *("_softmax", "_safe_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
        *("native_layer_norm", "native_group_norm", "native_batch_norm", "_fused_rms_norm"),
        *("native_layer_norm_backward", "native_group_norm_backward"),
        *("native_batch_norm_backward", "_fused_rms_norm_backward"),
        *("logsumexp", "gelu", "gelu_backward", "silu", "silu_backward", "mish_backward"),
        *("glu", "glu_backward"),
    }
)


def in_parts(func: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
    """What computes this call step by step, or None if it is to be left whole."""
    parts = _parts_of(func)
    if parts and all(tensor.numel() and not tensor.is_complex() for tensor in flat(args)):
        return parts
    return None


@cache
def _parts_of(func: Any) -> Callable[..., Any] | None:
    op = operator(func)
    if op.written:
        return None
    if op.name in _AS_TORCH_HAS_THEM or func.namespace == "prims":
        return decomposition(func)
    if op.name == "_log_softmax":
        return _log_softmax
    if op.name in ("var", "std", "var_mean", "std_mean") and "correction" in str(func):
        return partial(_moments, op.name)
    return None


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    """As kernels do it: the log-sum-exp is rounded at the size of the scores, then subtracted."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    result = (wide - wide.logsumexp(dim, keepdim=True)).contiguous()
    return result if half_to_float else result.to(x.dtype)


def _moments(
    name: str,
    x: torch.Tensor,
    dim: list[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> Any:
    """`var` and its kin in two passes, so that the error of the mean reaches the result."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.mean(dim, keepdim=True)
    count = x.numel() / max(mean.numel(), 1) - (1 if correction is None else correction)
    spread = (wide - mean).square().sum(dim, keepdim=keepdim) / max(count, 0)
    spread = (spread.sqrt() if name.startswith("std") else spread).to(x.dtype)
    return (spread, mean.view(spread.shape).to(x.dtype)) if name.endswith("mean") else spread
