"""The backward pass of layer norm and RMS norm.

With n the normalised input and g = dy * weight: dx = rstd * (g - mean(g) - n * mean(g * n)).
RMS norm has no mean(g) term.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgauge.kernels._launch import (
    as_rows,
    ceil_div,
    dense,
    launcher,
    optional_rows,
    walking_programs,
    walking_tile,
)
from kernelgauge.kernels._tiles import load_float, load_per_row, tile_rows

# Half the forward limit, because the two parameter gradients stay in registers too.
WIDEST_HELD = 8192
CHUNK = 4096


@triton.jit
def _load_terms(
    x_ptrs: tl.tensor, dy_ptrs: tl.tensor, mean_ptr: tl.tensor, rstd_ptr: tl.tensor,
    tile: tl.tensor, rows: tl.tensor, live: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The normalised input, the upstream gradient, which is 0 outside `live`, and rstd."""
    x, dy = load_float(x_ptrs, live), load_float(dy_ptrs, live)
    rstd = load_per_row(rstd_ptr, 1, tile, rows, x.shape[0])
    if mean_ptr is not None:
        x -= load_per_row(mean_ptr, 1, tile, rows, x.shape[0])
    return x * rstd, dy, rstd


@triton.jit
def _norm_row_sums_kernel(
    x_ptr: tl.tensor, x_stride: tl.int64, dy_ptr: tl.tensor, dy_stride: tl.int64,
    weight_ptr: tl.tensor, mean_ptr: tl.tensor, rstd_ptr: tl.tensor, sums_ptr: tl.tensor,
    cols: tl.int32, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """sum(g * n) and sum(g) of one row that is too wide to hold."""
    row = tl.program_id(0).to(tl.int64)
    along, level = tl.zeros([1, COLS], tl.float32), tl.zeros([1, COLS], tl.float32)
    for first in range(0, cols, COLS):
        col = first + tl.arange(0, COLS)[None, :]
        normed, g, _ = _load_terms(
            x_ptr + row * x_stride + col, dy_ptr + row * dy_stride + col,
            mean_ptr, rstd_ptr, row, tl.num_programs(0), col < cols,
        )  # fmt: skip
        if weight_ptr is not None:
            g *= load_float(weight_ptr + col, col < cols)
        along += g * normed
        level += g
    tl.store(sums_ptr + 2 * row, tl.sum(along))
    if mean_ptr is not None:
        tl.store(sums_ptr + 2 * row + 1, tl.sum(level))


@triton.jit(do_not_specialize=["rows"])
def _norm_backward_kernel(
    x_ptr: tl.tensor, x_stride: tl.int64, dy_ptr: tl.tensor, dy_stride: tl.int64,
    dtotal_ptr: tl.tensor, dtotal_stride: tl.int64,
    weight_ptr: tl.tensor, mean_ptr: tl.tensor, rstd_ptr: tl.tensor, sums_ptr: tl.tensor,
    dx_ptr: tl.tensor, parts_ptr: tl.tensor, rows: tl.int64, cols: tl.int32,
    BIAS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Walk down one block of columns, and leave this program's part of the parameter gradients."""
    col = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    # Loaded for each row, so that the threads hold it as they hold the tile.
    spread = tl.broadcast_to(col, [ROWS, COLS])
    weight = 1.0 if weight_ptr is None else load_float(weight_ptr + spread, spread < cols)
    dweight, dbias = tl.zeros([ROWS, COLS], tl.float32), tl.zeros([ROWS, COLS], tl.float32)

    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), STAGES):
        row = tile_rows(tile, ROWS)
        live = (row < rows) & (col < cols)
        normed, dy, rstd = _load_terms(
            x_ptr + row * x_stride + col, dy_ptr + row * dy_stride + col,
            mean_ptr, rstd_ptr, tile, rows, live,
        )  # fmt: skip
        dweight += dy * normed
        dbias += dy
        if dx_ptr is not None:
            if dtotal_ptr is not None:
                dtotal = load_float(dtotal_ptr + row * dtotal_stride + col, live)
            g = dy * weight
            if sums_ptr is None:
                along, level = tl.sum(g * normed, 1, keep_dims=True), tl.sum(g, 1, keep_dims=True)
            else:
                along = load_per_row(sums_ptr, 2, tile, rows, ROWS)
                if mean_ptr is not None:
                    level = load_per_row(sums_ptr + 1, 2, tile, rows, ROWS)
            if mean_ptr is not None:
                g -= level / cols
            dx = (g - normed * (along / cols)) * rstd
            if dtotal_ptr is not None:
                dx += dtotal
            tl.store(dx_ptr + row * cols + col, dx, mask=live)

    if parts_ptr is not None:
        part = parts_ptr + tl.program_id(0).to(tl.int64) * (2 if BIAS else 1) * cols + col
        tl.store(part, tl.sum(dweight, 0, keep_dims=True), mask=col < cols)
        if BIAS:
            tl.store(part + cols, tl.sum(dbias, 0, keep_dims=True), mask=col < cols)


@launcher("dx", "dweight", "dbias")
def norm_backward(
    x: Tensor, dy: Tensor, dtotal: Tensor | None, weight: Tensor | None,
    mean: Tensor | None, rstd: Tensor,
    dx: Tensor | None, dweight: Tensor | None, dbias: Tensor | None,
) -> None:  # fmt: skip
    x, dy, weight = as_rows(x), as_rows(dy), dense(weight)
    rows, cols = x.shape
    if cols == 0:
        return
    inputs = (x, x.stride(0), dy, dy.stride(0))
    held = cols <= WIDEST_HELD
    sums = None
    if not held and dx is not None and rows:
        sums = rstd.new_empty(rows, 2)
        _norm_row_sums_kernel[(rows,)](
            *inputs, weight, mean, rstd, sums, cols, COLS=CHUNK, num_warps=8
        )

    tile = walking_tile(cols, WIDEST_HELD if held else CHUNK, x, dy, dtotal)
    blocks = ceil_div(cols, tile["COLS"])
    programs = walking_programs(x, tile, blocks)
    parts = None
    if dweight is not None or dbias is not None:
        parts = x.new_empty(programs, 1 if dbias is None else 2, cols, dtype=torch.float32)
    if programs:
        _norm_backward_kernel[(programs, blocks)](
            *inputs, *optional_rows(dtotal), weight, mean, rstd, sums, dx, parts, rows, cols,
            BIAS=dbias is not None, **tile,
        )  # fmt: skip
    if parts is not None:
        for gradient, total in zip((dweight, dbias), parts.sum(0), strict=False):
            if gradient is not None:
                gradient.copy_(total)
