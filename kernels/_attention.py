"""Flash attention: an online softmax over blocks of keys, so that no score reaches memory."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernelgauge.kernels._attention_backward import attention_backward
from kernelgauge.kernels._attention_tiles import (
    ALIGNMENT,
    LOG2_E,
    SIZES,
    exp_below,
    head_rows,
    key_span,
    load_rows,
    query_tile,
    streamed,
    strided,
    visible,
    within,
)
from kernelgauge.kernels._checks import check_tensor
from kernelgauge.kernels._launch import ceil_div, dense, gradient_for, launcher, power_of_two
from kernelgauge.kernels._matmul import autocast, precision
from kernelgauge.kernels._tiles import MINUS_INF, finite_or_zero
from kernelgauge.kernels._tuning import tuned

LARGEST_HEAD = 128
# A fused multiply-add rounds the scaled maximum, which puts all its row's weights off by a factor
# that grows with it until they overflow. Below this, in powers of 2, the factor is under 1.00003.
LARGEST_FUSED = tl.constexpr(1024.0)


@tuned(
    tma=(128, 128, 8, 3),
    halves=[(128, 64, 8, 3), (128, 128, 8, 3), (64, 32, 4, 2)],
    floats=(32, 32, 4, 1),
    key=["BLOCK_D", "CAUSAL", "PRECISION"],
)
@streamed("k", "v", rows="BLOCK_N")
@triton.jit(do_not_specialize=SIZES)
def _attention_forward_kernel(
    q_ptr: tl.tensor, q_strides: tl.tuple, k_ptr: tl.tensor, k_strides: tl.tuple,
    v_ptr: tl.tensor, v_strides: tl.tuple, out_ptr: tl.tensor, out_strides: tl.tuple,
    padding_ptr: tl.tensor, peak_ptr: tl.tensor, log_sum_ptr: tl.tensor,
    heads: tl.int32, group: tl.int32, queries: tl.int32, keys: tl.int32, size: tl.int32,
    scale: tl.float32, k_tiles: tl.tensor_descriptor, v_tiles: tl.tensor_descriptor,
    CAUSAL: tl.constexpr, PRECISION: tl.constexpr, TMA: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, first_query = query_tile(heads, queries, BLOCK_M)
    query, kv_head = first_query + tl.arange(0, BLOCK_M), head // group
    rows = within(query, queries, size, BLOCK_D)
    q = tl.load(head_rows(q_ptr, q_strides, batch, head, query, BLOCK_D), mask=rows, other=0.0)
    clear, beyond = key_span(first_query, queries, keys, padding_ptr, batch, CAUSAL, BLOCK_M)
    clear = tl.maximum(clear, 0) // BLOCK_N * BLOCK_N

    # First the blocks that every query sees whole, with no mask and one instruction to an exponent.
    peak = tl.full([BLOCK_M], MINUS_INF, tl.float32)
    total, out = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    rate, largest = scale * LOG2_E, tl.zeros([BLOCK_M], tl.float32)
    held = (tl.arange(0, BLOCK_D) < size)[None, :]
    for first in range(0, clear, BLOCK_N):
        k = load_rows(k_tiles, k_ptr, k_strides, batch, kv_head, first, held, BLOCK_N, BLOCK_D)
        scores = tl.dot(q, k.T, input_precision=PRECISION)
        higher = tl.maximum(peak, tl.max(scores, 1))
        largest = tl.maximum(largest, tl.abs(higher))
        weights = tl.exp2(tl.fma(scores, rate, -(higher * rate)[:, None]))
        shrink = exp_below(peak, higher, scale)
        peak, total = higher, total * shrink + tl.sum(weights, 1)
        v = load_rows(v_tiles, v_ptr, v_strides, batch, kv_head, first, held, BLOCK_N, BLOCK_D)
        out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None], input_precision=PRECISION)

    # Then the rest, or all of them anew if the scores were too large for that.
    sound = tl.max(largest) * rate < LARGEST_FUSED
    peak = tl.where(sound, peak, MINUS_INF)
    total, out = tl.where(sound, total, 0.0), tl.where(sound, out, 0.0)
    for first in range(tl.where(sound, clear, 0), beyond, BLOCK_N):
        key = first + tl.arange(0, BLOCK_N)
        live = within(key, keys, size, BLOCK_D)
        k = load_rows(k_tiles, k_ptr, k_strides, batch, kv_head, first, live, BLOCK_N, BLOCK_D)
        seen = visible(query, key, queries, keys, padding_ptr, batch, CAUSAL)
        scores = tl.where(seen, tl.dot(q, k.T, input_precision=PRECISION), MINUS_INF)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shift = finite_or_zero(higher)
        weights = exp_below(scores, shift[:, None], scale)
        shrink = exp_below(peak, shift, scale)
        peak, total = higher, total * shrink + tl.sum(weights, 1)
        v = load_rows(v_tiles, v_ptr, v_strides, batch, kv_head, first, live, BLOCK_N, BLOCK_D)
        out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None], input_precision=PRECISION)

    total = tl.where(total == 0, 1.0, total)  # a query that sees no key gets zeros
    out_ptrs = head_rows(out_ptr, out_strides, batch, head, query, BLOCK_D)
    tl.store(out_ptrs, out * (1 / total)[:, None], mask=rows)
    at = (batch * heads + head).to(tl.int64) * queries + query
    tl.store(peak_ptr + at, finite_or_zero(peak), mask=query < queries)
    tl.store(log_sum_ptr + at, tl.log2(total), mask=query < queries)


@launcher("out", "peak", "log_sum")
def _attention_forward(
    q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None,
    out: Tensor, peak: Tensor, log_sum: Tensor, scale: float, causal: bool,
) -> None:  # fmt: skip
    if q.numel():
        batch, queries, heads, size = q.shape
        _attention_forward_kernel[
            lambda tile: (batch * heads * ceil_div(queries, tile["BLOCK_M"]),)
        ](
            *strided(q), *strided(k), *strided(v), out, out.stride()[:3], padding, peak, log_sum,
            heads, heads // k.shape[2], queries, k.shape[1], size, scale,
            CAUSAL=causal, PRECISION=precision(q), BLOCK_D=power_of_two(size),
        )  # fmt: skip


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None,
        scale: float, causal: bool,
    ) -> Tensor:  # fmt: skip
        batch, queries, heads, _ = q.shape
        out = q.new_empty(q.shape)
        # Saved separately, because adding a large maximum to the log of the sum would round it
        # away.
        peak = q.new_empty(batch, heads, queries, dtype=torch.float32)
        log_sum = torch.empty_like(peak)
        _attention_forward(q, k, v, padding, out, peak, log_sum, scale, causal)
        ctx.save_for_backward(q, k, v, padding, out, peak, log_sum)
        ctx.scale, ctx.causal = scale, causal
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> Any:
        q, k, v, padding, out, peak, log_sum = ctx.saved_tensors
        wants_q, wants_k, wants_v = ctx.needs_input_grad[:3]
        dq = q.new_empty(q.shape)
        dk, dv = gradient_for(k, wants_k or wants_v), gradient_for(v, wants_k or wants_v)
        attention_backward(
            q, k, v, padding, out, peak, log_sum, dout, dq, dk, dv, ctx.scale, ctx.causal
        )
        gradients = dq if wants_q else None, dk if wants_k else None, dv if wants_v else None
        return *gradients, None, None, None


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """softmax(query @ key.T * scale) @ value, for `query` [batch, heads, queries, size].

    `key` and `value` are [batch, kv_heads, keys, size], where kv_heads divides heads.
    `key_padding_mask` [batch, keys] is True at the keys to ignore. `causal` aligns the last query
    with the last key, as a KV cache needs. A query that sees no key gives zeros.
    """
    query, key, value = autocast(query, key, value)
    check_tensor("query", query, ["batch", "heads", "queries", "size"])
    batch, heads, _, size = query.shape
    like: dict[str, Any] = {"dtypes": [query.dtype], "beside": query}
    check_tensor("key", key, [batch, "kv_heads", "keys", size], **like)
    check_tensor("value", value, key.shape, **like)
    if not 1 <= size <= LARGEST_HEAD:
        raise ValueError(f"query must have a head size from 1 to {LARGEST_HEAD}, not {size}")
    if not 1 <= key.shape[1] <= heads or heads % key.shape[1]:
        raise ValueError(f"key has {key.shape[1]} heads, which must divide the {heads} of query")
    if key_padding_mask is not None:
        shape = [batch, key.shape[2]]
        check_tensor("key_padding_mask", key_padding_mask, shape, dtypes=[torch.bool], beside=query)
    scale = size**-0.5 if scale is None else float(scale)
    if not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")

    operands = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    if size % ALIGNMENT:
        operands = [F.pad(tensor, (0, -size % ALIGNMENT)) for tensor in operands]
    out = _Attention.apply(*operands, dense(key_padding_mask), scale, bool(causal))
    return (out[..., :size] if size % ALIGNMENT else out).transpose(1, 2)
