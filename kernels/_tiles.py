"""Device functions for the row tiles of memory-bound kernels."""

import triton
import triton.language as tl

MINUS_INF = tl.constexpr(float("-inf"))
# Neighbouring 16-bit values that one access brings to one thread.
LANE_WIDTH = tl.constexpr(8)


@triton.jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The rows of a tile as a column vector, in int64 so that no offset made from them wraps."""
    return tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load_per_row(
    ptr: tl.tensor, stride: tl.tensor, tile: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr,
    other: tl.constexpr = 0,
) -> tl.tensor:  # fmt: skip
    """One value for each row of a tile, as a column vector.

    It is loaded in 1-D, since a 2-D load would fetch it for every element that a thread holds.
    """
    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return tl.load(ptr + row * stride, mask=row < rows, other=other)[:, None]


@triton.jit
def load_float(pointers: tl.tensor, live: tl.tensor, other: tl.constexpr = 0.0) -> tl.tensor:
    return tl.load(pointers, mask=live, other=other).to(tl.float32)


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """A maximum that can be subtracted from its row even if that holds only -inf so far."""
    return tl.where(peak == MINUS_INF, 0.0, peak)


@triton.jit
def in_lanes(chunk: tl.tensor) -> tl.tensor:
    """A chunk as [rows, lanes, LANE_WIDTH]. To reduce a lane, no warp waits for another."""
    return tl.reshape(chunk, [chunk.shape[0], chunk.shape[1] // LANE_WIDTH, LANE_WIDTH])


@triton.jit
def fold_chunk(peak: tl.tensor, total: tl.tensor, chunk: tl.tensor) -> tl.tuple:
    """Take a chunk into each lane's maximum and its sum of exp(x - maximum)."""
    x = in_lanes(chunk)
    higher = tl.maximum(peak, tl.max(x, 2))
    shift = finite_or_zero(higher)
    return higher, total * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift[:, :, None]), 2)


@triton.jit
def fold_lanes(peak: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Each row's maximum and sum, as column vectors, from those of its lanes."""
    highest = tl.max(peak, 1, keep_dims=True)
    return highest, tl.sum(total * tl.exp(peak - finite_or_zero(highest)), 1, keep_dims=True)
