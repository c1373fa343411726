"""SwiGLU: silu(gate) * up."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernelgauge.kernels._checks import check_rows, check_tensor
from kernelgauge.kernels._launch import (
    TILE_ELEMENTS,
    as_rows,
    ceil_div,
    distinct,
    gradient_for,
    launcher,
    optional_rows,
    row_tile,
)
from kernelgauge.kernels._tiles import load_float, tile_rows

# Narrow enough that the usual intermediate sizes, such as 768 and 14336, leave no lane idle.
WIDEST = 256
# A row this long is likely a flat vector, which would leave all but one row of a tall tile idle.
FLAT = 1 << 16


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _locate(
    rows: tl.tensor, used_ptr: tl.tensor, cols: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    if used_ptr is not None:
        rows = tl.load(used_ptr)
    blocks = tl.cdiv(cols, COLS)
    row = tile_rows(tl.program_id(0) // blocks, ROWS)
    col = tl.program_id(0) % blocks * COLS + tl.arange(0, COLS)[None, :]
    return row, col, (row < rows) & (col < cols)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["used_ptr"])
def _swiglu_forward_kernel(
    gate_ptr: tl.tensor, gate_stride: tl.int64, up_ptr: tl.tensor, up_stride: tl.int64,
    y_ptr: tl.tensor, used_ptr: tl.tensor, rows: tl.int64, cols: tl.int64,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row, col, live = _locate(rows, used_ptr, cols, ROWS, COLS)
    gate = load_float(gate_ptr + row * gate_stride + col, live)
    up = load_float(up_ptr + row * up_stride + col, live)
    tl.store(y_ptr + row * cols + col, gated(gate, up), mask=live)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["used_ptr"])
def _swiglu_backward_kernel(
    gate_ptr: tl.tensor, gate_stride: tl.int64, up_ptr: tl.tensor, up_stride: tl.int64,
    dy_ptr: tl.tensor, dy_stride: tl.int64,
    dgate_ptr: tl.tensor, dgate_stride: tl.int64, dup_ptr: tl.tensor, dup_stride: tl.int64,
    used_ptr: tl.tensor, rows: tl.int64, cols: tl.int64, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row, col, live = _locate(rows, used_ptr, cols, ROWS, COLS)
    gate = load_float(gate_ptr + row * gate_stride + col, live)
    dy = load_float(dy_ptr + row * dy_stride + col, live)
    sigmoid = tl.sigmoid(gate)
    if dgate_ptr is not None:
        up = load_float(up_ptr + row * up_stride + col, live)
        slope = sigmoid * (1 + gate * (1 - sigmoid))
        tl.store(dgate_ptr + row * dgate_stride + col, dy * up * slope, mask=live)
    if dup_ptr is not None:
        tl.store(dup_ptr + row * dup_stride + col, dy * gate * sigmoid, mask=live)


def _launch(kernel: Any, gate: Tensor, up: Tensor, *rest: Any) -> None:
    if gate.numel():
        gate = as_rows(gate)
        rows, cols = gate.shape
        tile = row_tile(cols, WIDEST if cols < FLAT else TILE_ELEMENTS)
        grid = (ceil_div(rows, tile["ROWS"]) * ceil_div(cols, tile["COLS"]),)
        kernel[grid](gate, gate.stride(0), *optional_rows(up), *rest, rows, cols, **tile)


def launch_swiglu(gate: Tensor, up: Tensor, y: Tensor, used: Tensor | None = None) -> None:
    """Fill `y`, or only as many rows of it as the scalar `used` says."""
    _launch(_swiglu_forward_kernel, gate, up, y, used)


def launch_swiglu_backward(
    gate: Tensor, up: Tensor, dy: Tensor, dgate: Tensor | None, dup: Tensor | None,
    used: Tensor | None = None,
) -> None:  # fmt: skip
    gradients = *optional_rows(dy), *optional_rows(dgate), *optional_rows(dup)
    _launch(_swiglu_backward_kernel, gate, up, *gradients, used)


@launcher("y")
def _swiglu_forward(gate: Tensor, up: Tensor, y: Tensor) -> None:
    launch_swiglu(gate, up, y)


@launcher("dgate", "dup")
def _swiglu_backward(
    gate: Tensor, up: Tensor, dy: Tensor, dgate: Tensor | None, dup: Tensor | None
) -> None:
    launch_swiglu_backward(gate, up, dy, dgate, dup)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        y = gate.new_empty(gate.shape)
        _swiglu_forward(gate, up, y)
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        dgate = gradient_for(gate, ctx.needs_input_grad[0])
        dup = gradient_for(up, ctx.needs_input_grad[1])
        _swiglu_backward(gate, up, dy, dgate, dup)
        return dgate, dup


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`. The two halves from `.chunk(2, -1)` are read in place."""
    check_rows("gate", gate)
    check_tensor("up", up, gate.shape, dtypes=[gate.dtype], beside=gate)
    return _SwiGlu.apply(*distinct(gate, up))
