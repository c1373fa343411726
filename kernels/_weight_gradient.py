"""A weight's gradient, dy.T @ x, for each group of rows."""

import triton
import triton.language as tl
from torch import Tensor

from kernelgauge.kernels._launch import ceil_div
from kernelgauge.kernels._matmul import (
    Operand,
    banded_tile,
    pointed_terms,
    precision,
    product,
    tiles_of,
)
from kernelgauge.kernels._tuning import tuned_matmul


@tuned_matmul("outs", "ins")
@triton.heuristics(
    {
        "dy_tiles": lambda a: tiles_of(a["dy_ptr"], a["BLOCK_K"], a["BLOCK_M"], a["TMA"]),
        "x_tiles": lambda a: tiles_of(a["x_ptr"], a["BLOCK_K"], a["BLOCK_N"], a["TMA"]),
    }
)
@triton.jit(do_not_specialize=["rows"])
def _weight_gradient_kernel(
    dy_ptr: tl.tensor, dy_stride: tl.int64, x_ptr: tl.tensor, x_stride: tl.int64,
    offsets_ptr: tl.tensor, dweight_ptr: tl.tensor, rows: tl.int32, outs: tl.int32, ins: tl.int32,
    dy_tiles: tl.tensor_descriptor, x_tiles: tl.tensor_descriptor, PRECISION: tl.constexpr,
    TMA: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(1).to(tl.int64)
    if offsets_ptr is None:
        share = tl.cdiv(tl.cdiv(rows, BLOCK_K), tl.num_programs(1)) * BLOCK_K
        first, beyond = group * share, tl.minimum((group + 1) * share, rows)
    else:
        first, beyond = tl.load(offsets_ptr + group), tl.load(offsets_ptr + group + 1)
    down, across = banded_tile(tl.program_id(0), tl.cdiv(outs, BLOCK_M), tl.cdiv(ins, BLOCK_N))
    top, left = down * BLOCK_M, across * BLOCK_N
    row, col = top + tl.arange(0, BLOCK_M), left + tl.arange(0, BLOCK_N)
    dy_rows, x_rows = dy_ptr + first * dy_stride + row, x_ptr + first * x_stride + col
    dy = Operand(dy_rows, row < outs, dy_stride, dy_tiles, (0, top, first), True)
    x = Operand(x_rows, col < ins, x_stride, x_tiles, (0, left, first), True)

    # A descriptor would read on into the next group, so the last rows go through pointers.
    length = (beyond - first).to(tl.int32)
    whole = length - length % BLOCK_K
    total = product(dy, x, whole, True, BLOCK_K, PRECISION)
    if whole < length:
        dy_rest = pointed_terms(dy, whole, length, False, BLOCK_K)
        x_rest = pointed_terms(x, whole, length, False, BLOCK_K)
        total = tl.dot(dy_rest, x_rest.T, total, input_precision=PRECISION)
    at = (group * outs + row[:, None]) * ins + col[None, :]
    tl.store(dweight_ptr + at, total, mask=(row < outs)[:, None] & (col < ins)[None, :])


def launch_weight_gradient(dy: Tensor, x: Tensor, offsets: Tensor | None, dweight: Tensor) -> None:
    """Fill `dweight` [groups, outs, ins] with dy.T @ x over each group of rows.

    The groups lie between `offsets`, or are equal shares of the rows.
    """
    groups, outs, ins = dweight.shape
    if dweight.numel():
        _weight_gradient_kernel[
            lambda tile: (ceil_div(outs, tile["BLOCK_M"]) * ceil_div(ins, tile["BLOCK_N"]), groups)
        ](
            dy, dy.stride(0), x, x.stride(0), offsets, dweight, len(x), outs, ins,
            PRECISION=precision(x),
        )  # fmt: skip
