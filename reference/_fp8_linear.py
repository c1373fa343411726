import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
LARGEST = 448.0
LEAST_PEAK = 2.0**-100


def _spread(blocks: Tensor, like: Tensor, block_rows: int) -> Tensor:
    """Each block's value at every element of that block."""
    rows, cols = like.shape
    return blocks.repeat_interleave(block_rows, 0)[:rows].repeat_interleave(BLOCK, 1)[:, :cols]


def fp8_quantize(x: Tensor, *, block_rows: int = 1) -> tuple[Tensor, Tensor]:
    """`x` in e4m3, with each block's largest magnitude at 448, and the scales that undo that."""
    x, (rows, cols) = x.detach().float(), x.shape
    padded = F.pad(x.abs(), (0, -cols % BLOCK, 0, -rows % block_rows))
    blocks = padded.reshape(len(padded) // block_rows, block_rows, padded.shape[1] // BLOCK, BLOCK)
    peak = blocks.amax((1, 3)).clamp(min=LEAST_PEAK)
    inverse = torch.full_like(peak, LARGEST) / peak
    return (x * _spread(inverse, x, block_rows)).to(torch.float8_e4m3fn), peak * (1 / LARGEST)


def _restored(q: Tensor, scale: Tensor, block_rows: int) -> Tensor:
    return q.float() * _spread(scale, q, block_rows)


def _rounded(x: Tensor, block_rows: int = 1) -> Tensor:
    return _restored(*fp8_quantize(x, block_rows=block_rows), block_rows)


class _Product(torch.autograd.Function):
    """Each of the three products rounds its operands in blocks along its own sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rounded_weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, rounded_weight)
        return _rounded(x) @ rounded_weight.T

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, rounded_weight = ctx.saved_tensors
        dweight = _rounded(dy.T) @ _rounded(x.T).T if ctx.needs_input_grad[1] else None
        return _rounded(dy) @ rounded_weight, dweight, None


def fp8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, weight_scale: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias` on operands rounded to e4m3, as are those of its gradients."""
    if weight_scale is None:
        rounded = _rounded(weight, BLOCK)
    else:
        weight = rounded = _restored(weight, weight_scale, BLOCK).detach()
    y = _Product.apply(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight, rounded)
    y = y if bias is None else y + bias
    return y.to(x.dtype).reshape(*x.shape[:-1], len(weight))
