"""What the forward and backward attention kernels share.

Every tensor is [batch, length, heads, size] with a dense last dimension, and comes with a tuple of
its other three strides. Causal attention aligns the last query with the last key.
"""

import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(1.4426950408889634)

# Head sizes are padded to a multiple of this, the unit by which Triton proves alignment.
ALIGNMENT = 16

SIZES = ["heads", "group", "queries", "keys"]


def strided(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The pointer and strides arguments, of a copy if wide accesses could not be used."""
    strides = tensor.stride()
    if strides[3] != 1 or any(n % ALIGNMENT for n in (*strides[:3], tensor.data_ptr())):
        tensor = tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor, tensor.stride()[:3]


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
def query_tile(heads: tl.tensor, queries: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """This program's batch, head and first query. The last queries, which see most, go first."""
    tiles = tl.cdiv(queries, BLOCK_M)
    pair, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    return pair // heads, pair % heads, (tiles - 1 - tile) * BLOCK_M


@triton.jit
def key_span(
    first_query: tl.tensor, queries: tl.tensor, keys: tl.tensor, padding_ptr: tl.tensor,
    CAUSAL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where the key blocks that need no mask end, and where those with anything to see end."""
    clear, beyond = keys, keys
    if CAUSAL:
        clear = tl.maximum(first_query + 1 + keys - queries, 0)
        beyond = tl.minimum(first_query + BLOCK_M + keys - queries, keys)
    if padding_ptr is not None:
        clear = 0
    return clear // BLOCK_N * BLOCK_N, beyond


@triton.jit
def real_keys(
    key: tl.tensor, keys: tl.tensor, padding_ptr: tl.tensor, batch: tl.tensor
) -> tl.tensor:
    real = key < keys
    if padding_ptr is not None:
        real &= tl.load(padding_ptr + batch.to(tl.int64) * keys + key, mask=real, other=1) == 0
    return real


@triton.jit
def visible(
    query: tl.tensor, key: tl.tensor, real: tl.tensor, lead: tl.tensor, CAUSAL: tl.constexpr
) -> tl.tensor:
    """Which query sees which key, where there are `lead` more keys than queries."""
    if CAUSAL:
        real = real & (key <= query + lead)
    return real


@triton.jit
def exp_below(scores: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """exp((scores - peak) * scale).

    Subtracting first costs an instruction more than the usual fused multiply-add, whose rounding
    error grows with the scores until the largest weight overflows.
    """
    return tl.exp2((scores - peak) * (scale * LOG2_E))
