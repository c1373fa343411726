import torch
from torch import Tensor


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Layer norm of the last dimension. With `residual`: (that of the sum, the sum)."""
    total = x if residual is None else x + residual
    wide = total.float()
    y = _scaled(wide - wide.mean(-1, keepdim=True), weight, eps)
    y = (y if bias is None else y + bias.float()).to(total.dtype)
    return y if residual is None else (y, total)


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """RMS norm of the last dimension. With `residual`: (that of the sum, the sum)."""
    total = x if residual is None else x + residual
    y = _scaled(total.float(), weight, eps).to(total.dtype)
    return y if residual is None else (y, total)


def _scaled(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return y if weight is None else y * weight.float()
