"""Device functions for the row tiles of memory-bound kernels."""

import triton
import triton.language as tl


@triton.jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The rows of a tile as a column vector, in int64 so that no offset made from them wraps."""
    return tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load_float(pointers: tl.tensor, live: tl.tensor, other: tl.constexpr = 0.0) -> tl.tensor:
    return tl.load(pointers, mask=live, other=other).to(tl.float32)
