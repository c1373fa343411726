"""Layer norm and RMS norm, which is layer norm with no mean and no bias."""

from typing import Any, overload

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernelgauge.kernels._checks import check_not_negative, check_rows, check_tensor
from kernelgauge.kernels._launch import (
    as_rows,
    ceil_div,
    dense,
    distinct,
    gradient_for,
    launcher,
    optional_rows,
    row_tile,
)
from kernelgauge.kernels._norm_backward import norm_backward
from kernelgauge.kernels._tiles import load_float, tile_rows

# The widest row that stays in registers. A wider one is read twice, in chunks.
WIDEST_HELD = 16384
CHUNK = 4096


@triton.jit
def _load_input(
    x_rows: tl.tensor, residual_ptr: tl.tensor, residual_at: tl.tensor, col: tl.tensor,
    live: tl.tensor, dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    x = load_float(x_rows + col, live)
    if residual_ptr is not None:
        # Rounded as the returned sum is, since that is what the backward pass reads.
        x = (x + load_float(residual_ptr + residual_at + col, live)).to(dtype).to(tl.float32)
    return x


@triton.jit
def _moments(x: tl.tensor, live: tl.tensor, count: tl.tensor, CENTER: tl.constexpr) -> tl.tensor:
    """The mean of each row, and the sum of squared distances from it."""
    mean = tl.zeros([x.shape[0], 1], tl.float32)
    if CENTER:
        mean = tl.sum(x, 1, keep_dims=True) / count
        # A second round takes out the rounding of the first, so a constant row centres exactly.
        mean += tl.sum(tl.where(live, x - mean, 0.0), 1, keep_dims=True) / count
        x = tl.where(live, x - mean, 0.0)
    return mean, tl.sum(x * x, 1, keep_dims=True)


@triton.jit
def _scale_and_shift(
    y: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, col: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    if weight_ptr is not None:
        y *= load_float(weight_ptr + col, col < cols)
    if bias_ptr is not None:
        y += load_float(bias_ptr + col, col < cols)
    return y


@triton.jit(do_not_specialize=["rows"])
def _norm_forward_kernel(
    x_ptr: tl.tensor, x_stride: tl.int64, residual_ptr: tl.tensor, residual_stride: tl.int64,
    weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    y_ptr: tl.tensor, sum_ptr: tl.tensor, mean_ptr: tl.tensor, rstd_ptr: tl.tensor,
    rows: tl.int64, cols: tl.int32, eps: tl.float32,
    HELD: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    CENTER: tl.constexpr = mean_ptr is not None
    dtype: tl.constexpr = y_ptr.dtype.element_ty
    row = tile_rows(tl.program_id(0), ROWS)
    lane = tl.arange(0, COLS)[None, :]
    x_rows, residual_at = x_ptr + row * x_stride, row * residual_stride

    live = (row < rows) & (lane < cols)
    x = _load_input(x_rows, residual_ptr, residual_at, lane, live, dtype)
    mean, squares = _moments(x, live, tl.minimum(cols, COLS).to(tl.float32), CENTER)
    if not HELD:
        tl.static_assert(ROWS == 1)
        for first in range(COLS, cols, COLS):
            inside = first + lane < cols
            chunk = _load_input(x_rows, residual_ptr, residual_at, first + lane, inside, dtype)
            count = tl.minimum(cols - first, COLS).to(tl.float32)
            chunk_mean, chunk_squares = _moments(chunk, inside, count, CENTER)
            squares += chunk_squares
            if CENTER:  # Chan's merge of moments: no difference of large sums is ever taken
                gap, share = chunk_mean - mean, count / (first + count)
                mean += gap * share
                squares += gap * gap * first * share

    rstd = tl.rsqrt(squares / cols + eps)
    tl.store(rstd_ptr + row, rstd, mask=row < rows)
    if CENTER:
        tl.store(mean_ptr + row, mean, mask=row < rows)

    for first in range(0, COLS if HELD else cols, COLS):
        col = first + lane
        inside = (row < rows) & (col < cols)
        chunk = x if HELD else _load_input(x_rows, residual_ptr, residual_at, col, inside, dtype)
        if sum_ptr is not None:
            tl.store(sum_ptr + row * cols + col, chunk, mask=inside)
        y = _scale_and_shift(
            (chunk - mean if CENTER else chunk) * rstd, weight_ptr, bias_ptr, col, cols
        )
        tl.store(y_ptr + row * cols + col, y, mask=inside)


@launcher("y", "total", "mean", "rstd")
def _norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    y: Tensor, total: Tensor | None, mean: Tensor | None, rstd: Tensor, eps: float,
) -> None:  # fmt: skip
    if x.numel() == 0:
        return
    x = as_rows(x)
    rows, cols = x.shape
    held = cols <= WIDEST_HELD
    tile = row_tile(cols, WIDEST_HELD if held else CHUNK)
    _norm_forward_kernel[(ceil_div(rows, tile["ROWS"]),)](
        x, x.stride(0), *optional_rows(residual), dense(weight), dense(bias),
        y, total, mean, rstd, rows, cols, eps, HELD=held, **tile,
    )  # fmt: skip


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        eps: float, center: bool,
    ) -> Any:  # fmt: skip
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        y = x.new_empty(x.shape, dtype=dtype)
        total = None if residual is None else torch.empty_like(y)
        rstd = x.new_empty(x.shape[:-1], dtype=torch.float32)
        mean = torch.empty_like(rstd) if center else None
        _norm_forward(x, residual, weight, bias, y, total, mean, rstd, eps)
        ctx.save_for_backward(x if total is None else total, weight, bias, mean, rstd)
        ctx.set_materialize_grads(False)
        return y if total is None else (y, total)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None = None) -> Any:
        x, weight, bias, mean, rstd = ctx.saved_tensors
        wants_x, wants_residual, wants_weight, wants_bias = ctx.needs_input_grad[:4]
        dx, dweight, dbias = dtotal, None, None
        if dy is not None:
            dx = gradient_for(x, wants_x or wants_residual)
            dweight, dbias = gradient_for(weight, wants_weight), gradient_for(bias, wants_bias)
            norm_backward(x, dy, dtotal, weight, mean, rstd, dx, dweight, dbias)
        return dx if wants_x else None, dx if wants_residual else None, dweight, dbias, None, None


def _norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    eps: float, center: bool,
) -> Any:  # fmt: skip
    check_rows("x", x)
    check_not_negative("eps", eps)
    if residual is not None:
        check_tensor("residual", residual, x.shape, beside=x)
    if weight is not None:
        check_tensor("weight", weight, x.shape[-1:], beside=x)
    if bias is not None:
        check_tensor("bias", bias, x.shape[-1:], beside=x)
    return _Norm.apply(*distinct(x, residual, weight, bias), float(eps), center)


@overload
def layer_norm(
    x: Tensor, weight: Tensor | None = ..., bias: Tensor | None = ..., eps: float = ...,
    *, residual: None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def layer_norm(
    x: Tensor, weight: Tensor | None = ..., bias: Tensor | None = ..., eps: float = ...,
    *, residual: Tensor,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5,
    *, residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Normalise the last dimension of `x` to mean 0 and variance 1, then scale and shift it.

    With `residual`, normalise `x + residual` and return the pair (normalised, sum). Results have
    the dtype of what is normalised, whatever those of `weight` and `bias`.
    """
    return _norm(x, residual, weight, bias, eps, center=True)


@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = ..., eps: float = ..., *, residual: None = ...
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = ..., eps: float = ..., *, residual: Tensor
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """Divide the last dimension of `x` by its root mean square, then scale it.

    `residual` and dtypes work as in `layer_norm`.
    """
    return _norm(x, residual, weight, None, eps, center=False)
