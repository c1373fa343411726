"""The backward pass of attention.

With p the weights and dp = dout @ v.T, the gradient of the scores is p * (dp - drift), where drift
is each query's sum of out * dout. One kernel owns blocks of queries and another blocks of keys.
Both recompute p, which costs two products more than atomics would, and is deterministic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgauge.kernels._attention_tiles import (
    SIZES,
    exp_below,
    head_rows,
    key_span,
    load_rows,
    query_tile,
    real_keys,
    real_span,
    streamed,
    strided,
    visible,
    within,
)
from kernelgauge.kernels._launch import ceil_div, launcher, power_of_two
from kernelgauge.kernels._matmul import precision
from kernelgauge.kernels._tiles import load_float
from kernelgauge.kernels._tuning import tuned

KEY = ["BLOCK_D", "CAUSAL", "PRECISION"]


@tuned(
    tma=(128, 64, 8, 3),
    halves=[(128, 64, 8, 3), (64, 64, 4, 2), (64, 32, 4, 2)],
    floats=(32, 32, 4, 1),
    key=KEY,
)
@streamed("k", "v", rows="BLOCK_N")
@triton.jit(do_not_specialize=SIZES)
def _attention_query_gradient_kernel(
    q_ptr: tl.tensor, q_strides: tl.tuple, k_ptr: tl.tensor, k_strides: tl.tuple,
    v_ptr: tl.tensor, v_strides: tl.tuple, dout_ptr: tl.tensor, dout_strides: tl.tuple,
    padding_ptr: tl.tensor, peak_ptr: tl.tensor, log_sum_ptr: tl.tensor, drift_ptr: tl.tensor,
    out_ptr: tl.tensor, dq_ptr: tl.tensor, dq_strides: tl.tuple,
    heads: tl.int32, group: tl.int32, queries: tl.int32, keys: tl.int32, size: tl.int32,
    scale: tl.float32, k_tiles: tl.tensor_descriptor, v_tiles: tl.tensor_descriptor,
    CAUSAL: tl.constexpr, PRECISION: tl.constexpr, TMA: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """dq, and the drift for the other kernel. `out` is laid out as dq is."""
    batch, head, first_query = query_tile(heads, queries, BLOCK_M)
    query, lane = first_query + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    rows = within(query, queries, size, BLOCK_D)
    q = tl.load(head_rows(q_ptr, q_strides, batch, head, query, BLOCK_D), mask=rows, other=0.0)
    dout_ptrs = head_rows(dout_ptr, dout_strides, batch, head, query, BLOCK_D)
    dout = tl.load(dout_ptrs, mask=rows, other=0.0)
    out = load_float(head_rows(out_ptr, dq_strides, batch, head, query, BLOCK_D), rows)
    drift = tl.sum(out * dout, 1)
    at = (batch * heads + head).to(tl.int64) * queries + query
    tl.store(drift_ptr + at, drift, mask=query < queries)
    peak = load_float(peak_ptr + at, query < queries)[:, None]
    log_sum = load_float(log_sum_ptr + at, query < queries)[:, None]

    kv_head = head // group
    dq = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    clear, beyond = key_span(first_query, queries, keys, padding_ptr, batch, CAUSAL, BLOCK_M)
    for first in range(0, beyond, BLOCK_N):
        key = first + lane
        held = within(key, keys, size, BLOCK_D)
        k = load_rows(k_tiles, k_ptr, k_strides, batch, kv_head, first, held, BLOCK_N, BLOCK_D)
        v = load_rows(v_tiles, v_ptr, v_strides, batch, kv_head, first, held, BLOCK_N, BLOCK_D)
        p = exp_below(tl.dot(q, k.T, input_precision=PRECISION), peak, scale, log_sum)
        if first + BLOCK_N > clear:
            p = tl.where(visible(query, key, queries, keys, padding_ptr, batch, CAUSAL), p, 0.0)
        dscores = p * (tl.dot(dout, v.T, input_precision=PRECISION) - drift[:, None])
        dq = tl.dot(dscores.to(k.dtype), k, dq, input_precision=PRECISION)
    tl.store(head_rows(dq_ptr, dq_strides, batch, head, query, BLOCK_D), dq * scale, mask=rows)


@tuned(
    tma=(32, 128, 8, 4),
    halves=[(32, 128, 8, 3), (16, 128, 8, 3), (16, 64, 4, 2)],
    floats=(32, 32, 4, 1),
    key=KEY,
)
@streamed("q", "dout", rows="BLOCK_M")
@triton.jit(do_not_specialize=SIZES)
def _attention_key_gradient_kernel(
    q_ptr: tl.tensor, q_strides: tl.tuple, k_ptr: tl.tensor, k_strides: tl.tuple,
    v_ptr: tl.tensor, v_strides: tl.tuple, dout_ptr: tl.tensor, dout_strides: tl.tuple,
    padding_ptr: tl.tensor, peak_ptr: tl.tensor, log_sum_ptr: tl.tensor, drift_ptr: tl.tensor,
    dv_ptr: tl.tensor, dk_ptr: tl.tensor, dk_strides: tl.tuple,
    heads: tl.int32, group: tl.int32, queries: tl.int32, keys: tl.int32, size: tl.int32,
    scale: tl.float32, q_tiles: tl.tensor_descriptor, dout_tiles: tl.tensor_descriptor,
    CAUSAL: tl.constexpr, PRECISION: tl.constexpr, TMA: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """dk and dv, summed over the query heads of a group. Scores are [keys, queries] here."""
    tiles = tl.cdiv(keys, BLOCK_N)
    pair, first_key = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK_N
    batch, kv_head = pair // (heads // group), pair % (heads // group)
    key, lane = first_key + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M)
    rows = within(key, keys, size, BLOCK_D)
    k = tl.load(head_rows(k_ptr, k_strides, batch, kv_head, key, BLOCK_D), mask=rows, other=0.0)
    v = tl.load(head_rows(v_ptr, v_strides, batch, kv_head, key, BLOCK_D), mask=rows, other=0.0)

    start = tl.maximum(first_key + queries - keys, 0) if CAUSAL else 0
    members = tl.where(first_key < real_span(keys, padding_ptr, batch)[1], group, 0)
    dk, dv = tl.zeros([BLOCK_N, BLOCK_D], tl.float32), tl.zeros([BLOCK_N, BLOCK_D], tl.float32)
    # One loop for the tiles of all the heads: two nested ones need more registers than there are.
    for step in range(members * tl.cdiv(queries - start, BLOCK_M)):
        member, first = step % group, start + step // group * BLOCK_M
        stats = (pair * group + member).to(tl.int64) * queries
        query = first + lane
        held = within(query, queries, size, BLOCK_D)
        head = kv_head * group + member
        q = load_rows(q_tiles, q_ptr, q_strides, batch, head, first, held, BLOCK_M, BLOCK_D)
        dout = load_rows(
            dout_tiles, dout_ptr, dout_strides, batch, head, first, held, BLOCK_M, BLOCK_D
        )
        peak = load_float(peak_ptr + stats + query, query < queries)[None, :]
        log_sum = load_float(log_sum_ptr + stats + query, query < queries)[None, :]
        drift = load_float(drift_ptr + stats + query, query < queries)[None, :]
        p = exp_below(tl.dot(k, q.T, input_precision=PRECISION), peak, scale, log_sum)
        if CAUSAL:
            if first + keys - queries < first_key + BLOCK_N:
                p = tl.where(key[:, None] <= query[None, :] + keys - queries, p, 0.0)
        dv = tl.dot(p.to(q.dtype), dout, dv, input_precision=PRECISION)
        dscores = p * (tl.dot(v, dout.T, input_precision=PRECISION) - drift)
        dk = tl.dot(dscores.to(q.dtype), q, dk, input_precision=PRECISION)

    # Keys do not mix here, so what was summed for a padded one can be dropped at the end.
    real = real_keys(key, keys, padding_ptr, batch)[:, None]
    dk, dv = tl.where(real, dk * scale, 0.0), tl.where(real, dv, 0.0)
    tl.store(head_rows(dk_ptr, dk_strides, batch, kv_head, key, BLOCK_D), dk, mask=rows)
    tl.store(head_rows(dv_ptr, dk_strides, batch, kv_head, key, BLOCK_D), dv, mask=rows)


@launcher("dq", "dk", "dv")
def attention_backward(
    q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None,
    out: Tensor, peak: Tensor, log_sum: Tensor, dout: Tensor,
    dq: Tensor, dk: Tensor | None, dv: Tensor | None, scale: float, causal: bool,
) -> None:  # fmt: skip
    batch, queries, heads, size = q.shape
    keys, kv_heads = k.shape[1:3]
    drift = torch.empty_like(peak)
    inputs = *strided(q), *strided(k), *strided(v), *strided(dout), padding, peak, log_sum, drift
    sizes = heads, heads // kv_heads, queries, keys, size, scale
    options = {"CAUSAL": causal, "PRECISION": precision(q), "BLOCK_D": power_of_two(size)}
    if dq.numel():
        _attention_query_gradient_kernel[
            lambda tile: (batch * heads * ceil_div(queries, tile["BLOCK_M"]),)
        ](*inputs, out, dq, dq.stride()[:3], *sizes, **options)
    if dk is not None and dk.numel():
        _attention_key_gradient_kernel[
            lambda tile: (batch * kv_heads * ceil_div(keys, tile["BLOCK_N"]),)
        ](*inputs, dv, dk, dk.stride()[:3], *sizes, **options)
