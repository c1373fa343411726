"""What the forward and backward attention kernels share.

Every tensor is [batch, length, heads, size] with a dense last dimension, and comes with a tuple of
its other three strides. Causal attention aligns the last query with the last key.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kernelgauge.kernels._descriptors import descriptor

LOG2_E = tl.constexpr(1.4426950408889634)

# Head sizes are padded to a multiple of this, the unit by which Triton proves alignment.
ALIGNMENT = 16

PADDING_SCAN = tl.constexpr(1024)
SIZES = ["heads", "group", "queries", "keys"]


def strided(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The pointer and strides arguments, of a copy if wide accesses could not be used."""
    strides = tensor.stride()
    if strides[3] != 1 or any(n % ALIGNMENT for n in (*strides[:3], tensor.data_ptr())):
        tensor = tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor, tensor.stride()[:3]


def streamed(*names: str, rows: str) -> Callable[[Any], Any]:
    """Give a kernel `NAME_tiles` for each `NAME_ptr` that its loop reads, `rows` at a time."""

    def tiles_of(name: str) -> Callable[[dict[str, Any]], Any]:
        return lambda a: (
            descriptor(a[f"{name}_ptr"].transpose(1, 2), (1, 1, a[rows], a["BLOCK_D"]))
            if a["TMA"]
            else None
        )

    return triton.heuristics({f"{name}_tiles": tiles_of(name) for name in names})


@triton.jit
def head_rows(
    ptr: tl.tensor, strides: tl.tuple, batch: tl.tensor, head: tl.tensor, row: tl.tensor,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers to the rows `row` of one head."""
    start = ptr + batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[2]
    return start + row.to(tl.int64)[:, None] * strides[1] + tl.arange(0, BLOCK_D)[None, :]


@triton.jit
def within(row: tl.tensor, length: tl.tensor, size: tl.tensor, BLOCK_D: tl.constexpr) -> tl.tensor:
    return (row < length)[:, None] & (tl.arange(0, BLOCK_D) < size)[None, :]


@triton.jit
def load_rows(
    tiles: tl.tensor_descriptor, ptr: tl.tensor, strides: tl.tuple,
    batch: tl.tensor, head: tl.tensor, first: tl.tensor, live: tl.tensor,
    ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One head's rows from `first` on. `live` is what exists, which a descriptor knows itself."""
    if tiles is None:
        # The scalar part of the address is apart, so that the rest is computed before the loop.
        ptr += tl.cast(first, tl.int64) * strides[1]
        ptrs = head_rows(ptr, strides, batch, head, tl.arange(0, ROWS), BLOCK_D)
        rows = tl.load(ptrs, mask=live, other=0.0)
    else:
        rows = tiles.load([batch, head, first, 0]).reshape(ROWS, BLOCK_D)
    return rows


@triton.jit
def query_tile(heads: tl.tensor, queries: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """This program's batch, head and first query. The last queries, which see most, go first."""
    tiles = tl.cdiv(queries, BLOCK_M)
    pair, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    return pair // heads, pair % heads, (tiles - 1 - tile) * BLOCK_M


@triton.jit
def real_span(keys: tl.tensor, padding_ptr: tl.tensor, batch: tl.tensor) -> tl.tuple:
    """The first key that is padding, and the end of the last that is not."""
    clear, beyond = keys, keys
    if padding_ptr is not None:
        beyond = tl.zeros_like(keys)
        for first in range(0, keys, PADDING_SCAN):
            key = first + tl.arange(0, PADDING_SCAN)
            real = real_keys(key, keys, padding_ptr, batch)
            clear = tl.minimum(clear, tl.min(tl.where(real, keys, key)))
            beyond = tl.maximum(beyond, tl.max(tl.where(real, key + 1, 0)))
    return clear, beyond


@triton.jit
def key_span(
    first_query: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    padding_ptr: tl.tensor, batch: tl.tensor, CAUSAL: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile's queries see all the keys before the first result, and none from the second on."""
    clear, beyond = real_span(keys, padding_ptr, batch)
    if CAUSAL:
        clear = tl.minimum(clear, first_query + 1 + keys - queries)
        beyond = tl.minimum(beyond, first_query + BLOCK_M + keys - queries)
    return clear, beyond


@triton.jit
def real_keys(
    key: tl.tensor, keys: tl.tensor, padding_ptr: tl.tensor, batch: tl.tensor
) -> tl.tensor:
    real = key < keys
    if padding_ptr is not None:
        real = tl.load(padding_ptr + batch.to(tl.int64) * keys + key, mask=real, other=1) == 0
    return real


@triton.jit
def visible(
    query: tl.tensor, key: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    padding_ptr: tl.tensor, batch: tl.tensor, CAUSAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    seen = real_keys(key, keys, padding_ptr, batch)[None, :]
    if CAUSAL:
        seen = seen & (key[None, :] <= query[:, None] + keys - queries)
    return seen


@triton.jit
def exp_below(
    scores: tl.tensor, peak: tl.tensor, scale: tl.tensor, log_sum: tl.tensor = 0.0
) -> tl.tensor:
    """exp((scores - peak) * scale) / 2 ** log_sum, for scores of any size."""
    return tl.exp2((scores - peak) * (scale * LOG2_E) - log_sum)
