"""A matrix product for each expert, over the rows that lie between its offsets."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelgauge.kernels._launch import ceil_div, power_of_two
from kernelgauge.kernels._matmul import (
    PROJECTION,
    Operand,
    banded_tile,
    column_halves,
    column_quarters,
    own_tiles,
    precision,
    product,
    programs_for,
    tiles_of,
    weight_tiles,
    with_unit_stride,
)
from kernelgauge.kernels._swiglu import gated
from kernelgauge.kernels._tuning import tuned_matmul


def _x_tiles(arguments: dict[str, Any]) -> TensorDescriptor | None:
    return PROJECTION["x_tiles"](arguments) if arguments["token_of_row_ptr"] is None else None


def _weight_tiles(arguments: dict[str, Any]) -> TensorDescriptor | None:
    if not arguments["SWIGLU"]:
        return weight_tiles(arguments)
    weight = arguments["weight_ptr"]
    if not weight.is_contiguous():
        return None
    # An expert's gate and up rows are two matrices, and a tile takes the same rows of both.
    halves = weight.view(2 * len(weight), arguments["outs"], arguments["ins"])
    return tiles_of(halves, arguments["BLOCK_N"] // 2, arguments["BLOCK_K"], arguments["TMA"], 2)


@tuned_matmul("experts", "outs", "ins", "out_step", "SWIGLU")
@triton.heuristics(PROJECTION | {"x_tiles": _x_tiles, "weight_tiles": _weight_tiles})
@triton.jit(do_not_specialize=["experts"])
def _grouped_kernel(
    x_ptr: tl.tensor, x_stride: tl.int64, token_of_row_ptr: tl.tensor, weight_ptr: tl.tensor,
    expert_step: tl.int64, out_step: tl.tensor, in_step: tl.tensor, offsets_ptr: tl.tensor,
    y_ptr: tl.tensor, gated_ptr: tl.tensor, experts: tl.int32, outs: tl.int32, ins: tl.int32,
    x_tiles: tl.tensor_descriptor, weight_tiles: tl.tensor_descriptor, SWIGLU: tl.constexpr,
    EXPERTS: tl.constexpr, PRECISION: tl.constexpr, TRANSPOSED: tl.constexpr, EVEN: tl.constexpr,
    TMA: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """y = x @ weight[expert].T. With SWIGLU, a weight has `outs` gate rows, then `outs` up rows."""
    HALVES: tl.constexpr = 2 if SWIGLU else 1
    WIDTH: tl.constexpr = BLOCK_N // HALVES
    each = tl.arange(0, EXPERTS)
    starts = tl.load(offsets_ptr + each, mask=each < experts, other=0)
    ends = tl.load(offsets_ptr + each + 1, mask=each < experts, other=0)
    heights = tl.cdiv(ends - starts, BLOCK_M).to(tl.int32)
    height, width, bottoms = tl.sum(heights), tl.cdiv(outs, WIDTH), tl.cumsum(heights)
    if tl.program_id(0) >= height * width:
        return

    start, stop, step = own_tiles(height * width, TMA)
    for tile in range(start, stop, step):
        down, across = banded_tile(tile, height, width)
        earlier = bottoms <= down
        expert = tl.sum(earlier.to(tl.int32)).to(tl.int64)
        before = down - tl.sum(tl.where(earlier, heights, 0))
        top, left = tl.load(offsets_ptr + expert) + before * BLOCK_M, across * WIDTH
        row = top + tl.arange(0, BLOCK_M)
        ours = row < tl.load(offsets_ptr + expert + 1)
        source = row
        if token_of_row_ptr is not None:
            source = tl.load(token_of_row_ptr + row, mask=ours, other=0)
        # A descriptor also reads rows that are not ours, whose results are not stored.
        x = Operand(x_ptr + source * x_stride, ours, 1, x_tiles, (0, top, 0), False)
        lane = tl.arange(0, BLOCK_N)
        feature = left + (lane % WIDTH if SWIGLU else lane)
        weight_row = feature + lane // WIDTH * outs if SWIGLU else feature
        weight = Operand(
            weight_ptr + expert * expert_step + weight_row * out_step, feature < outs, in_step,
            weight_tiles, (expert * HALVES, left, 0), TRANSPOSED,
        )  # fmt: skip
        y = product(x, weight, ins, EVEN, BLOCK_K, PRECISION)

        if SWIGLU:
            gates, ups = column_halves(y)
            parts, up_parts = column_quarters(gates), column_quarters(ups)
        else:
            parts = column_quarters(y)
        for PART in tl.static_range(4):
            col = left + PART * (WIDTH // 4) + tl.arange(0, WIDTH // 4)[None, :]
            at, live = row[:, None] * outs, ours[:, None] & (col < outs)
            if y_ptr is not None:
                tl.store(y_ptr + HALVES * at + col, parts[PART], mask=live)
                if SWIGLU:
                    tl.store(y_ptr + 2 * at + outs + col, up_parts[PART], mask=live)
            if SWIGLU:
                tl.store(gated_ptr + at + col, gated(parts[PART], up_parts[PART]), mask=live)


def grouped(
    x: Tensor, weight: Tensor, offsets: Tensor, y: Tensor | None,
    token_of_row: Tensor | None = None, gated: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill `y`, and `gated` with its SwiGLU. The rows are those of `x`, or its `token_of_row`."""
    weight = with_unit_stride(weight)
    halves = 1 if gated is None else 2
    experts, outs, ins = weight.shape[0], weight.shape[1] // halves, weight.shape[2]
    rows = len(x if token_of_row is None else token_of_row)

    def grid(config: dict[str, Any]) -> tuple[int]:
        # Enough for any split of the rows: each expert has at most one partial tile.
        height = rows // config["BLOCK_M"] + experts
        return programs_for(height * ceil_div(outs, config["BLOCK_N"] // halves), config, x)

    if rows and outs:
        _grouped_kernel[grid](
            x, x.stride(0), token_of_row, weight, *weight.stride(), offsets, y, gated,
            experts, outs, ins, SWIGLU=gated is not None,
            EXPERTS=max(power_of_two(experts), 32), PRECISION=precision(x),
        )  # fmt: skip
