"""The experts of a mixture: grouped matrix products over sorted rows, and the weighted combine.

Rows past the last offset belong to no expert held here, and no kernel uses or writes them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernelgauge.kernels._grouped import grouped
from kernelgauge.kernels._launch import as_rows, ceil_div, gradient_for, launcher, row_tile
from kernelgauge.kernels._swiglu import launch_swiglu, launch_swiglu_backward
from kernelgauge.kernels._tiles import load_float, load_per_row, tile_rows
from kernelgauge.kernels._weight_gradient import launch_weight_gradient

COMBINE_TILE = 2048


@triton.jit(do_not_specialize=["tokens", "top_k"])
def _combine_kernel(
    y_ptr: tl.tensor, row_of_pair_ptr: tl.tensor, gates_ptr: tl.tensor, out_ptr: tl.tensor,
    tokens: tl.int64, hidden: tl.int32, top_k: tl.int32, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0)
    token = tile_rows(tile, ROWS)
    col = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    total = tl.zeros([ROWS, COLS], tl.float32)
    for choice in range(top_k):
        row = load_per_row(row_of_pair_ptr + choice, top_k, tile, tokens, ROWS, -1).to(tl.int64)
        y = load_float(y_ptr + row * hidden + col, (row >= 0) & (col < hidden))
        if gates_ptr is not None:
            y *= tl.where(row >= 0, load_per_row(gates_ptr + choice, top_k, tile, tokens, ROWS), 0)
        total += y
    tl.store(out_ptr + token * hidden + col, total, mask=(token < tokens) & (col < hidden))


def _combine(y: Tensor, row_of_pair: Tensor, gates: Tensor | None, out: Tensor) -> None:
    """Sum the rows of each token, in the order of its choices, which makes it deterministic."""
    if out.numel():
        (tokens, top_k), hidden = row_of_pair.shape, y.shape[1]
        tile = row_tile(hidden, COMBINE_TILE, COMBINE_TILE)
        grid = ceil_div(tokens, tile["ROWS"]), ceil_div(hidden, tile["COLS"])
        _combine_kernel[grid](y, row_of_pair, gates, out, tokens, hidden, top_k, **tile)


@triton.jit(do_not_specialize=["pairs", "top_k"])
def _combine_backward_kernel(
    dout_ptr: tl.tensor, dout_stride: tl.int64, y_ptr: tl.tensor, row_of_pair_ptr: tl.tensor,
    gates_ptr: tl.tensor, dy_ptr: tl.tensor, dgates_ptr: tl.tensor,
    pairs: tl.int64, hidden: tl.int32, top_k: tl.int32, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    pair = tile_rows(tl.program_id(0), ROWS)
    row = load_per_row(row_of_pair_ptr, 1, tl.program_id(0), pairs, ROWS, -1).to(tl.int64)
    gate = load_per_row(gates_ptr, 1, tl.program_id(0), pairs, ROWS)
    dgate = tl.zeros([ROWS, COLS], tl.float32)
    for first in range(0, hidden, COLS):
        col = first + tl.arange(0, COLS)[None, :]
        live = (row >= 0) & (col < hidden)
        dout = load_float(dout_ptr + pair // top_k * dout_stride + col, live)
        dgate += dout * load_float(y_ptr + row * hidden + col, live)
        tl.store(dy_ptr + row * hidden + col, dout * gate, mask=live)
    tl.store(dgates_ptr + pair, tl.sum(dgate, 1, keep_dims=True), mask=pair < pairs)


@launcher("projected", "activated", "y", "out")
def _experts_forward(
    x: Tensor, gates: Tensor, gate_up: Tensor, down: Tensor,
    token_of_row: Tensor, row_of_pair: Tensor, offsets: Tensor,
    projected: Tensor | None, activated: Tensor, y: Tensor, out: Tensor, fused: bool,
) -> None:  # fmt: skip
    if fused:
        grouped(as_rows(x), gate_up, offsets, projected, token_of_row, activated)
    else:
        assert projected is not None
        grouped(as_rows(x.index_select(0, token_of_row)), gate_up, offsets, projected)
        gate, up = projected.tensor_split(2, 1)
        launch_swiglu(gate, up, activated, offsets[-1])
    grouped(activated, down, offsets, y)
    _combine(y, row_of_pair, gates, out)


@launcher("dx", "dgates", "dgate_up", "ddown")
def _experts_backward(
    dout: Tensor, x: Tensor, gates: Tensor, gate_up: Tensor, down: Tensor,
    token_of_row: Tensor, row_of_pair: Tensor, offsets: Tensor,
    projected: Tensor, activated: Tensor, y: Tensor,
    dx: Tensor | None, dgates: Tensor, dgate_up: Tensor | None, ddown: Tensor | None,
) -> None:  # fmt: skip
    dout, dy = as_rows(dout), torch.empty_like(y)
    pairs, hidden = y.shape
    if pairs:
        tile = row_tile(hidden, COMBINE_TILE, COMBINE_TILE)
        _combine_backward_kernel[(ceil_div(pairs, tile["ROWS"]),)](
            dout, dout.stride(0), y, row_of_pair, gates, dy, dgates,
            pairs, hidden, gates.shape[1], **tile,
        )  # fmt: skip
    if ddown is not None:
        launch_weight_gradient(dy, activated, offsets, ddown)
    if dx is None and dgate_up is None:
        return

    dactivated, dprojected = torch.empty_like(activated), torch.empty_like(projected)
    grouped(dy, down.mT, offsets, dactivated)
    (gate, up), (dgate, dup) = projected.tensor_split(2, 1), dprojected.tensor_split(2, 1)
    launch_swiglu_backward(gate, up, dactivated, dgate, dup, offsets[-1])
    rows = dy  # `dy` is no longer needed, so the two steps below reuse its buffer
    if dgate_up is not None:
        # A gather along the summed dimension would stall the product's pipeline, so it is a copy.
        torch.index_select(x, 0, token_of_row, out=rows)
        launch_weight_gradient(dprojected, rows, offsets, dgate_up)
    if dx is not None:
        grouped(dprojected, gate_up.mT, offsets, rows)
        _combine(rows, row_of_pair, None, dx)


class Experts(torch.autograd.Function):
    """The gated sum, for each token of `x` [tokens, hidden], of the experts held here."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gates: Tensor, gate_up: Tensor, down: Tensor,
        token_of_row: Tensor, row_of_pair: Tensor, offsets: Tensor, fused: bool, training: bool,
    ) -> Tensor:  # fmt: skip
        rows, (_, hidden, intermediate) = token_of_row.shape[0], down.shape
        projected = x.new_empty(rows, 2 * intermediate) if training or not fused else None
        activated, y = x.new_empty(rows, intermediate), x.new_empty(rows, hidden)
        out = x.new_empty(x.shape)
        tensors = x, gates, gate_up, down, token_of_row, row_of_pair, offsets
        _experts_forward(*tensors, projected, activated, y, out, fused)
        ctx.save_for_backward(*tensors, projected, activated, y)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> Any:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
        x, gates, gate_up, down = saved[:4]
        dx, dgates = gradient_for(x, wanted[0]), torch.empty_like(gates)
        dgate_up, ddown = gradient_for(gate_up, wanted[2]), gradient_for(down, wanted[3])
        _experts_backward(dout, *saved, dx, dgates, dgate_up, ddown)
        return dx, dgates, dgate_up, ddown, None, None, None, None, None
