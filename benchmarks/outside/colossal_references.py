"""What Colossal-AI's Triton ops compute, in plain torch, for `capture --reference`."""

import torch


def _store(cache, table, first, rows):
    """`rows` are one sequence's tokens from position `first` on."""
    at = torch.arange(first, first + len(rows), device=rows.device)
    blocks, slots = table[at // cache.shape[-2]].long(), at % cache.shape[-2]
    cache[blocks, ..., slots, :] = rows.view(*rows.shape[:2], *cache.shape[2:-2], cache.shape[-1])


def _load(cache, table, length):
    at = torch.arange(length, device=cache.device)
    return cache[table[at // cache.shape[-2]].long(), ..., at % cache.shape[-2], :].flatten(2)


def _attend(q, k, v, scale, slopes):
    """The queries are the last tokens. All are tokens by heads by channels."""
    k, v = (one.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for one in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * (scale or q.shape[-1] ** -0.5)
    at = torch.arange(len(k), device=q.device)
    back = at[len(k) - len(q) :, None] - at
    if slopes is not None:
        scores = scores - slopes[:, None, None] * back
    weights = scores.masked_fill(back < 0, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v).to(q.dtype)


def _rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    cos, sin = cos[: len(x), None], sin[: len(x), None]
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def copy_k_to_blocked_cache(k, k_cache, kv_lengths, block_tables, n=1):
    for rows, length, table in zip(k, kv_lengths.tolist(), block_tables, strict=True):
        _store(k_cache, table, length - n, rows)


def copy_kv_to_blocked_cache(k, v, k_cache, v_cache, kv_lengths, block_tables):
    copy_k_to_blocked_cache(k, k_cache, kv_lengths, block_tables)
    copy_k_to_blocked_cache(v, v_cache, kv_lengths, block_tables)


def decoding_fused_rotary_embedding(q, k, v, cos, sin, k_cache, v_cache, block_tables, kv_lengths):
    q.copy_(_rotated(q, cos, sin))
    k.copy_(_rotated(k, cos, sin))
    copy_kv_to_blocked_cache(k[:, None], v[:, None], k_cache, v_cache, kv_lengths, block_tables)


def context_attention_unpadded(
    q, k, v, k_cache, v_cache, context_lengths, block_tables, *, alibi_slopes=None
):
    parts = [one.split(context_lengths.tolist()) for one in (q, k, v)]
    outputs = []
    for queries, keys, values, table in zip(*parts, block_tables, strict=True):
        _store(k_cache, table, 0, keys)
        _store(v_cache, table, 0, values)
        outputs.append(_attend(queries, keys, values, None, alibi_slopes))
    return torch.cat(outputs).flatten(1)


def flash_decoding_attention(
    q, k_cache, v_cache, kv_seq_len, block_tables, *, output, alibi_slopes, sm_scale, q_len
):
    outputs = [
        _attend(rows, _load(k_cache, table, n), _load(v_cache, table, n), sm_scale, alibi_slopes)
        for rows, n, table in zip(q.split(q_len), kv_seq_len.tolist(), block_tables, strict=True)
    ]
    return output.copy_(torch.cat(outputs))


def get_xine_cache(lengths, cos_cache, sin_cache, is_prompts=False):
    if is_prompts:
        at = torch.cat([torch.arange(n, device=lengths.device) for n in lengths.tolist()])
    else:
        at = lengths - 1
    return cos_cache[at], sin_cache[at]


def rms_layernorm(x, weight, eps, residual=None):
    if residual is not None:
        x += residual
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype), x
