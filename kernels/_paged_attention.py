"""Attention of one new token for each sequence, over keys and values in a paged cache.

A sequence is cut into shares that programs take side by side, and a second kernel merges them.
Where the cuts lie depends on that sequence's length alone, so its bits do not depend on the batch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgauge.kernels._attention_tiles import exp_below, within
from kernelgauge.kernels._checks import check_tensor
from kernelgauge.kernels._launch import ceil_div, launcher, power_of_two, will_differentiate
from kernelgauge.kernels._matmul import precision
from kernelgauge.kernels._tiles import MINUS_INF, finite_or_zero

LARGEST_HEAD = 256
INDICES = (torch.int32, torch.int64)

# A share is a multiple of this many tokens. Its partial result then costs a few percent of the
# bytes of its keys and values.
SHARE_UNIT = tl.constexpr(256)
# With 8 key heads, one sequence gives each processor of an H100 about four programs.
MOST_SHARES = tl.constexpr(64)
# One tile of keys. Several programs then fit a processor, and hide each other's loads.
TILE_BYTES = 16384


@triton.jit
def _cut(lengths_ptr: tl.tensor, sequence: tl.tensor, capacity: tl.tensor) -> tl.tuple:
    """A sequence's length, and the tokens in each of its shares."""
    length = tl.minimum(tl.maximum(tl.load(lengths_ptr + sequence), 0), capacity).to(tl.int32)
    return length, tl.maximum(tl.cdiv(length, MOST_SHARES * SHARE_UNIT), 1) * SHARE_UNIT


@triton.jit
def _load_slots(
    cache_ptr: tl.tensor, strides: tl.tuple, block: tl.tensor, slot: tl.tensor, head: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:  # fmt: skip
    start = cache_ptr + block * strides[0] + slot.to(tl.int64) * strides[1] + head * strides[2]
    lane = tl.arange(0, live.shape[1]).to(tl.int64)
    return tl.load(start[:, None] + lane[None, :] * strides[3], mask=live, other=0.0)


@triton.jit(do_not_specialize=["kv_heads", "group", "width", "blocks"])
def _paged_share_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, k_strides: tl.tuple, v_ptr: tl.tensor, v_strides: tl.tuple,
    tables_ptr: tl.tensor, lengths_ptr: tl.tensor,
    parts_ptr: tl.tensor, peaks_ptr: tl.tensor, totals_ptr: tl.tensor,
    kv_heads: tl.int32, group: tl.int32, size: tl.int32, width: tl.int32, blocks: tl.int64,
    scale: tl.float32, SLOTS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """The query heads that have one key head in common, on one share of a sequence."""
    pair = tl.program_id(0).to(tl.int64)
    sequence, head = pair // kv_heads, pair % kv_heads
    length, share = _cut(lengths_ptr, sequence, width * SLOTS)
    start = tl.program_id(1) * share
    if start >= length:
        return
    member, lane = tl.program_id(2) * BLOCK_G + tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)
    row, rows = pair * group + member, within(member, group, size, BLOCK_D)
    q = tl.load(q_ptr + row[:, None] * size + lane[None, :], mask=rows, other=0.0)

    peak = tl.full([BLOCK_G], MINUS_INF, tl.float32)
    total, out = tl.zeros([BLOCK_G], tl.float32), tl.zeros([BLOCK_G, BLOCK_D], tl.float32)
    for first in range(start, tl.minimum(start + share, length), BLOCK_N):
        token = first + tl.arange(0, BLOCK_N)
        entry = tables_ptr + sequence * width + token // SLOTS
        block = tl.load(entry, mask=token < length, other=-1).to(tl.int64)
        real = (block >= 0) & (block < blocks)
        live = real[:, None] & (lane < size)[None, :]
        k = _load_slots(k_ptr, k_strides, block, token % SLOTS, head, live)
        scores = tl.where(real[None, :], tl.dot(q, k.T, input_precision=PRECISION), MINUS_INF)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shift = finite_or_zero(higher)
        weights = exp_below(scores, shift[:, None], scale)
        shrink = exp_below(peak, shift, scale)
        peak, total = higher, total * shrink + tl.sum(weights, 1)
        v = _load_slots(v_ptr, v_strides, block, token % SLOTS, head, live)
        out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None], input_precision=PRECISION)

    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(parts_ptr + at[:, None] * size + lane[None, :], out, mask=rows)
    tl.store(peaks_ptr + at, peak, mask=member < group)
    tl.store(totals_ptr + at, total, mask=member < group)


@triton.jit(do_not_specialize=["heads", "shares", "capacity"])
def _paged_merge_kernel(
    parts_ptr: tl.tensor, peaks_ptr: tl.tensor, totals_ptr: tl.tensor, lengths_ptr: tl.tensor,
    out_ptr: tl.tensor, heads: tl.int32, size: tl.int32, shares: tl.int32, capacity: tl.int32,
    scale: tl.float32, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    length, share = _cut(lengths_ptr, row // heads, capacity)
    part, lane, used = tl.arange(0, MOST_SHARES), tl.arange(0, BLOCK_D), tl.cdiv(length, share)
    at = row * shares + part
    peak = tl.load(peaks_ptr + at, mask=part < used, other=MINUS_INF)
    weight = exp_below(peak, finite_or_zero(tl.max(peak, 0)), scale)
    total = tl.sum(weight * tl.load(totals_ptr + at, mask=part < used, other=0.0), 0)
    live = within(part, used, size, BLOCK_D)
    parts = tl.load(parts_ptr + at[:, None] * size + lane[None, :], mask=live, other=0.0)
    # The highest score has a weight of 1, so only a sequence with no token has a lower total.
    out = tl.sum(parts * weight[:, None], 0) / tl.maximum(total, 1.0)
    tl.store(out_ptr + row * size + lane, out, mask=lane < size)


@launcher("out")
def _paged_attention(
    q: Tensor, k: Tensor, v: Tensor, tables: Tensor, lengths: Tensor, out: Tensor, scale: float
) -> None:
    if not q.numel():
        return
    (batch, heads, size), (blocks, slots, kv_heads, _), width = q.shape, k.shape, tables.shape[1]
    group, capacity, lengths = heads // kv_heads, width * slots, lengths.contiguous()
    shares = min(max(ceil_div(capacity, SHARE_UNIT.value), 1), MOST_SHARES.value)
    parts = q.new_empty(batch, heads, shares, size, dtype=torch.float32)
    peaks, totals = (parts.new_empty(batch, heads, shares) for _ in range(2))

    lanes = max(power_of_two(size), 16)
    tokens = min(TILE_BYTES // (lanes * q.element_size()), 64)
    # Tensor cores take at least 16 rows. Beyond 4,096 elements the sums would spill.
    members = min(max(power_of_two(group), 16), 4096 // lanes, 64)
    _paged_share_kernel[(batch * kv_heads, shares, ceil_div(group, members))](
        q.contiguous(), k, k.stride(), v, v.stride(), tables.contiguous(), lengths,
        parts, peaks, totals, kv_heads, group, size, width, blocks, scale,
        SLOTS=slots, PRECISION=precision(q), BLOCK_G=members, BLOCK_D=lanes, BLOCK_N=tokens,
        num_warps=4, num_stages=3,
    )  # fmt: skip
    _paged_merge_kernel[(batch * heads,)](
        parts, peaks, totals, lengths, out, heads, size, shares, capacity, scale, BLOCK_D=lanes
    )


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
) -> Tensor:
    """Attention of `query` [batch, heads, size] over each sequence's first `lengths` tokens.

    The caches are [blocks, slots, kv_heads, size]. Token t of sequence b is in slot `t % slots` of
    block `block_tables[b, t // slots]`. An entry that names no block, such as -1, holds no tokens,
    and a sequence with none gives zeros. There is no backward pass.
    """
    check_tensor("query", query, ["batch", "heads", "size"])
    batch, heads, size = query.shape
    like: dict[str, Any] = {"dtypes": [query.dtype], "beside": query}
    check_tensor("key_cache", key_cache, ["blocks", "slots", "kv_heads", size], **like)
    check_tensor("value_cache", value_cache, key_cache.shape, **like)
    check_tensor("block_tables", block_tables, [batch, "width"], dtypes=INDICES, beside=query)
    check_tensor("lengths", lengths, [batch], dtypes=INDICES, beside=query)
    _, slots, kv_heads, _ = key_cache.shape
    if not 1 <= size <= LARGEST_HEAD:
        raise ValueError(f"query must have a head size from 1 to {LARGEST_HEAD}, not {size}")
    if not 1 <= kv_heads <= heads or heads % kv_heads:
        raise ValueError(f"key_cache has {kv_heads} heads, which must divide the {heads} of query")
    if slots == 0:
        raise ValueError("key_cache must have at least one slot in a block")
    for name, tensor in ("query", query), ("key_cache", key_cache), ("value_cache", value_cache):
        if will_differentiate(tensor):
            raise ValueError(
                f"{name} requires a gradient, and paged_attention has no backward pass; "
                "call it under torch.no_grad()"
            )
    scale = size**-0.5 if scale is None else float(scale)
    if not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    out = query.new_empty(query.shape)
    _paged_attention(query, key_cache, value_cache, block_tables, lengths, out, scale)
    return out
