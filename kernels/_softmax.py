"""Softmax. A row too wide to hold is read twice: once for its running maximum and sum."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernelgauge.kernels._checks import check_rows
from kernelgauge.kernels._launch import as_rows, ceil_div, launcher, row_tile
from kernelgauge.kernels._tiles import MINUS_INF, finite_or_zero, fold_chunk, load_float, tile_rows

# The widest rows that stay in registers. The backward pass holds two rows.
WIDEST_FORWARD = 32768
WIDEST_BACKWARD = 16384
CHUNK = 8192


@triton.jit(do_not_specialize=["rows"])
def _softmax_forward_kernel(
    x_ptr: tl.tensor, x_stride: tl.int64, y_ptr: tl.tensor, rows: tl.int64, cols: tl.int32,
    HELD: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row = tile_rows(tl.program_id(0), ROWS)
    lane = tl.arange(0, COLS)[None, :]
    x_rows, y_rows = x_ptr + row * x_stride, y_ptr + row * cols
    if HELD:
        live = (row < rows) & (lane < cols)
        x = load_float(x_rows + lane, live, MINUS_INF)
        weights = tl.exp(x - tl.max(x, 1, keep_dims=True))
        tl.store(y_rows + lane, weights * (1 / tl.sum(weights, 1, keep_dims=True)), mask=live)
    else:
        tl.static_assert(ROWS == 1)
        peak, total = tl.full([ROWS, 1], MINUS_INF, tl.float32), tl.zeros([ROWS, 1], tl.float32)
        for first in range(0, cols, COLS):
            x = load_float(x_rows + first + lane, first + lane < cols, MINUS_INF)
            peak, total = fold_chunk(peak, total, x)
        # Backwards, since the chunks read last are the likeliest to be in the cache still.
        for chunk in range(tl.cdiv(cols, COLS), 0, -1):
            col = (chunk - 1) * COLS + lane
            live = col < cols
            weights = tl.exp(load_float(x_rows + col, live, MINUS_INF) - finite_or_zero(peak))
            tl.store(y_rows + col, weights * (1 / total), mask=live)


@triton.jit(do_not_specialize=["rows"])
def _softmax_backward_kernel(
    y_ptr: tl.tensor, dy_ptr: tl.tensor, dy_stride: tl.int64, dx_ptr: tl.tensor,
    rows: tl.int64, cols: tl.int32, HELD: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row = tile_rows(tl.program_id(0), ROWS)
    lane = tl.arange(0, COLS)[None, :]
    y_rows, dy_rows, dx_rows = y_ptr + row * cols, dy_ptr + row * dy_stride, dx_ptr + row * cols
    if HELD:
        live = (row < rows) & (lane < cols)
        y, dy = load_float(y_rows + lane, live), load_float(dy_rows + lane, live)
        tl.store(dx_rows + lane, y * (dy - tl.sum(y * dy, 1, keep_dims=True)), mask=live)
    else:
        tl.static_assert(ROWS == 1)
        products = tl.zeros([ROWS, COLS], tl.float32)
        for first in range(0, cols, COLS):
            col = first + lane
            live = col < cols
            products += load_float(y_rows + col, live) * load_float(dy_rows + col, live)
        expected = tl.sum(products, 1, keep_dims=True)
        for chunk in range(tl.cdiv(cols, COLS), 0, -1):
            col = (chunk - 1) * COLS + lane
            live = col < cols
            y, dy = load_float(y_rows + col, live), load_float(dy_rows + col, live)
            tl.store(dx_rows + col, y * (dy - expected), mask=live)


@launcher("y")
def _softmax_forward(x: Tensor, y: Tensor) -> None:
    if x.numel():
        x = as_rows(x)
        rows, cols = x.shape
        held = cols <= WIDEST_FORWARD
        tile = row_tile(cols, WIDEST_FORWARD if held else CHUNK)
        grid = (ceil_div(rows, tile["ROWS"]),)
        _softmax_forward_kernel[grid](x, x.stride(0), y, rows, cols, HELD=held, **tile)


@launcher("dx")
def _softmax_backward(y: Tensor, dy: Tensor, dx: Tensor) -> None:
    if y.numel():
        dy = as_rows(dy)
        rows, cols = dy.shape
        held = cols <= WIDEST_BACKWARD
        tile = row_tile(cols, WIDEST_BACKWARD if held else CHUNK)
        grid = (ceil_div(rows, tile["ROWS"]),)
        _softmax_backward_kernel[grid](y, dy, dy.stride(0), dx, rows, cols, HELD=held, **tile)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = x.new_empty(x.shape)
        _softmax_forward(x, y)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        dx = torch.empty_like(y)
        _softmax_backward(y, dy, dx)
        return dx


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Softmax along `dim`. An entry of -inf gives 0, and a row of nothing else NaN, as in torch."""
    check_rows("x", x)
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim must be one of the {x.dim()} dimensions of x, not {dim}")
    if dim in (-1, x.dim() - 1):
        return _Softmax.apply(x)
    return _Softmax.apply(x.movedim(dim, -1)).movedim(-1, dim)
