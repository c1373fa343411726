"""Softmax. A row too wide to hold is read twice: once for its running maximum and sum."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernelgauge.kernels._checks import check_rows
from kernelgauge.kernels._launch import (
    as_rows,
    ceil_div,
    launcher,
    row_tile,
    walking_programs,
    walking_tile,
)
from kernelgauge.kernels._tiles import (
    LANE_WIDTH,
    MINUS_INF,
    finite_or_zero,
    fold_chunk,
    fold_lanes,
    load_float,
    tile_rows,
)

# The widest rows that stay in registers. The backward pass holds two rows.
WIDEST_FORWARD = 32768
WIDEST_BACKWARD = 16384
CHUNK = 4096


@triton.jit(do_not_specialize=["rows"])
def _softmax_forward_kernel(
    x_ptr: tl.tensor, x_stride: tl.int64, y_ptr: tl.tensor, rows: tl.int64, cols: tl.int32,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row, col = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLS)[None, :]
    live = (row < rows) & (col < cols)
    x = load_float(x_ptr + row * x_stride + col, live, MINUS_INF)
    weights = tl.exp(x - tl.max(x, 1, keep_dims=True))
    y = weights * (1 / tl.sum(weights, 1, keep_dims=True))
    tl.store(y_ptr + row * cols + col, y, mask=live)


@triton.jit(do_not_specialize=["rows"])
def _softmax_backward_kernel(
    y_ptr: tl.tensor, dy_ptr: tl.tensor, dy_stride: tl.int64, dx_ptr: tl.tensor,
    rows: tl.int64, cols: tl.int32, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row, col = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLS)[None, :]
    live = (row < rows) & (col < cols)
    y = load_float(y_ptr + row * cols + col, live)
    dy = load_float(dy_ptr + row * dy_stride + col, live)
    tl.store(dx_ptr + row * cols + col, y * (dy - tl.sum(y * dy, 1, keep_dims=True)), mask=live)


# A wide row's second pass should find it in the L2 cache. So only one row for each processor is
# under way, that pass starts with the chunks read last, and results leave the cache first.
@triton.jit(do_not_specialize=["rows"])
def _wide_softmax_forward_kernel(
    x_ptr: tl.tensor, x_stride: tl.int64, y_ptr: tl.tensor, rows: tl.int64, cols: tl.int32,
    ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    lane = tl.arange(0, COLS)[None, :]
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        x_row, y_row = x_ptr + row * x_stride, y_ptr + row * cols
        total = tl.zeros([ROWS, COLS // LANE_WIDTH], tl.float32)
        peak = tl.full(total.shape, MINUS_INF, tl.float32)
        for first in tl.range(0, cols, COLS, STAGES):
            x = load_float(x_row + first + lane, first + lane < cols, MINUS_INF)
            peak, total = fold_chunk(peak, total, x)
        peak, total = fold_lanes(peak, total)
        for done in tl.range(0, cols, COLS, STAGES):
            col = (cols - 1) // COLS * COLS - done + lane
            weights = tl.exp(load_float(x_row + col, col < cols) - finite_or_zero(peak))
            y = weights * (1 / total)
            tl.store(y_row + col, y, mask=col < cols, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["rows"])
def _wide_softmax_backward_kernel(
    y_ptr: tl.tensor, dy_ptr: tl.tensor, dy_stride: tl.int64, dx_ptr: tl.tensor,
    rows: tl.int64, cols: tl.int32, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    lane = tl.arange(0, COLS)[None, :]
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        y_row, dy_row, dx_row = y_ptr + row * cols, dy_ptr + row * dy_stride, dx_ptr + row * cols
        products = tl.zeros([ROWS, COLS], tl.float32)
        for first in tl.range(0, cols, COLS, STAGES):
            col = first + lane
            products += load_float(y_row + col, col < cols) * load_float(dy_row + col, col < cols)
        expected = tl.sum(products)
        for done in tl.range(0, cols, COLS, STAGES):
            col = (cols - 1) // COLS * COLS - done + lane
            y, dy = load_float(y_row + col, col < cols), load_float(dy_row + col, col < cols)
            dx = y * (dy - expected)
            tl.store(dx_row + col, dx, mask=col < cols, eviction_policy="evict_first")


@launcher("y")
def _softmax_forward(x: Tensor, y: Tensor) -> None:
    if x.numel():
        x = as_rows(x)
        rows, cols = x.shape
        if cols <= WIDEST_FORWARD:
            kernel, tile = _softmax_forward_kernel, row_tile(cols, WIDEST_FORWARD)
            programs = ceil_div(rows, tile["ROWS"])
        else:
            kernel, tile = _wide_softmax_forward_kernel, walking_tile(cols, CHUNK, x)
            programs = walking_programs(x, tile, 1)
        kernel[(programs,)](x, x.stride(0), y, rows, cols, **tile)


@launcher("dx")
def _softmax_backward(y: Tensor, dy: Tensor, dx: Tensor) -> None:
    if y.numel():
        dy = as_rows(dy)
        rows, cols = dy.shape
        if cols <= WIDEST_BACKWARD:
            kernel, tile = _softmax_backward_kernel, row_tile(cols, WIDEST_BACKWARD)
            programs = ceil_div(rows, tile["ROWS"])
        else:
            kernel, tile = _wide_softmax_backward_kernel, walking_tile(cols, CHUNK, y, dy)
            programs = walking_programs(dy, tile, 1)
        kernel[(programs,)](y, dy, dy.stride(0), dx, rows, cols, **tile)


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
