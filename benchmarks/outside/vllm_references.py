"""What some of vLLM's Triton ops compute, in plain torch, for `capture --reference`."""

import itertools

import torch
import torch.nn.functional as F

FLOAT32_EPS = 2.0**-23


def _normed(x, eps):
    return x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()


def moe_fused_mul_sum(
    inputs, topk_weights, outputs=None, topk_ids=None, expert_map=None, num_valid_tokens=None
):
    valid = torch.ones_like(topk_weights, dtype=torch.bool) if topk_ids is None else topk_ids >= 0
    written = valid.any(1)
    if expert_map is not None:
        valid = valid & (expert_map[topk_ids.clamp_min(0)] >= 0)
    if num_valid_tokens is not None:
        written &= torch.arange(len(inputs), device=inputs.device) < num_valid_tokens
    terms = inputs.float() * topk_weights.float()[..., None]
    total = terms.where(valid[..., None], 0).sum(1).to(inputs.dtype)
    return total if outputs is None else outputs.copy_(total.where(written[:, None], outputs))


def count_expert_num_tokens(topk_ids, num_local_experts, expert_map):
    ids = topk_ids[topk_ids >= 0]
    ids = ids if expert_map is None else expert_map[ids]
    return (ids[:, None] == torch.arange(num_local_experts, device=ids.device)).sum(0).int()


def linear_decode_forward_triton(q, k, v, kv_caches, slope_rate, slot_idx):
    decayed = kv_caches[slot_idx].float() * (-slope_rate.float()).exp()[:, None, None]
    state = decayed + k.float().mT * v.float()
    kv_caches[slot_idx] = state.to(kv_caches.dtype)
    return (q.float() @ state).flatten(1).to(q.dtype)


def merge_attn_states(
    output,
    prefix_output,
    prefix_lse,
    suffix_output,
    suffix_lse,
    output_lse=None,
    prefill_tokens_with_context=None,
    output_scale=None,
):
    lses = torch.stack([prefix_lse, suffix_lse]).float()
    lses = lses.masked_fill(lses == torch.inf, -torch.inf)
    if prefill_tokens_with_context is not None:
        lses[0, :, prefill_tokens_with_context:] = -torch.inf
    first, second = lses.softmax(0).nan_to_num(0).mT[..., None]
    merged = prefix_output.float() * first + suffix_output.float() * second
    output.copy_(merged if output_scale is None else (merged / output_scale).clamp(-448, 448))
    if output_lse is not None:
        output_lse.copy_(lses.logsumexp(0))


def context_attention_fwd(q, k, v, o, b_start_loc, b_seq_len, max_input_len, is_causal=True):
    for start, length in zip(b_start_loc.tolist(), b_seq_len.tolist(), strict=True):
        parts = (one[start : start + length].transpose(0, 1).float() for one in (q, k, v))
        attended = F.scaled_dot_product_attention(*parts, is_causal=is_causal, enable_gqa=True)
        o[start : start + length] = attended.transpose(0, 1)


def fused_q_kv_rmsnorm(qr, kv, q_weight, kv_weight, eps):
    return (_normed(qr, eps) * q_weight).to(qr.dtype), (_normed(kv, eps) * kv_weight).to(kv.dtype)


def _nibbles(packed):
    shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7], device=packed.device)
    return ((packed[..., None] >> shifts) & 15).flatten(1)


def awq_dequantize_triton(qweight, scales, zeros):
    group = len(qweight) // len(scales)
    steps = _nibbles(qweight) - _nibbles(zeros).repeat_interleave(group, 0)
    return steps * scales.repeat_interleave(group, 0)


def causal_conv1d_update(x, conv_state, weight, bias, activation, conv_state_indices):
    """It overwrites `x`. Line 0 of the state stands for a sequence that is padding."""
    live = conv_state_indices != 0
    lines, width = conv_state_indices[live], weight.shape[1]
    history = torch.cat([conv_state[lines][..., : width - 1], x[live]], -1)
    conv_state[lines, :, : width - 1] = history[..., 1 - width :]
    y = (history.float().unfold(-1, width, 1) * weight.float()[:, None]).sum(-1)
    y = y if bias is None else y + bias.float()[:, None]
    x[live] = (F.silu(y) if activation else y).to(x.dtype)
    return x


def layer_norm_fwd(
    x, weight, bias, eps, z=None, group_size=None, norm_before_gate=True, is_rms_norm=False
):
    gate = 1 if z is None else F.silu(z.float())
    groups = (x.float() * (1 if norm_before_gate else gate)).unflatten(
        1, (-1, group_size or x.shape[1])
    )
    y = _normed(groups if is_rms_norm else groups - groups.mean(-1, keepdim=True), eps)
    y = y.flatten(1) * weight.float() + (0 if bias is None else bias.float())
    return (y * (gate if norm_before_gate else 1)).to(x.dtype)


def per_token_quant_int8(x):
    peak = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-10)
    return (x.float() * (127 / peak)).round().to(torch.int8), peak / 127


def fused_sigmoid_gate_mul(x, gate):
    return (x.float() * gate.float().sigmoid()).to(x.dtype)


def fused_pre_fc_norms(inputs_embeds, hidden_states, emb_weight, hid_weight, eps):
    pairs = (inputs_embeds, emb_weight), (hidden_states, hid_weight)
    normed = [_normed(x, eps) * (1 + weight.float()) for x, weight in pairs]
    return torch.cat(normed, -1).to(inputs_embeds.dtype)


def pack_seq_triton(x, lengths, pad_value=-torch.inf):
    limits, parts = torch.finfo(x.dtype), x.float().split(lengths.tolist())
    fill = max(pad_value, limits.min) if limits.bits == 8 else pad_value  # casts to fp8 saturate
    return torch.nn.utils.rnn.pad_sequence(parts, True, fill).to(x.dtype)


def unpack_seq_triton(packed_tensor, lengths):
    rows = zip(packed_tensor.float(), lengths.tolist(), strict=True)
    return torch.cat([row[:length] for row, length in rows]).to(packed_tensor.dtype)


def gather_initial_states(state, indices, has_initial_state):
    return state[indices].where(has_initial_state.view(-1, *[1] * (state.ndim - 1)), 0)


def scatter_states(state, src, indices):
    live = indices != 0
    state[indices[live]] = src[live].to(state.dtype)


def awq_gemm_triton(input, qweight, scales, qzeros):
    return input @ awq_dequantize_triton(qweight, scales, qzeros)


def selective_state_update(state, x, dt, A, B, C, D, dt_bias, z, dt_softplus, out):
    step = dt.float() + dt_bias
    step = (F.softplus(step) if dt_softplus else step)[..., None]
    new = state.float() * (step * A).exp() + step * B[:, None] * x.float()[..., None]
    y = (new * C[:, None]).sum(-1) + x.float() * D
    state.copy_(new)
    out.copy_(y if z is None else y * F.silu(z.float()))


def quantize_fp8_pad_head_dim_triton(tensor, scale):
    scaled = (tensor.float() / scale.reshape(())).clamp(-448, 448)
    return F.pad(scaled, (0, -tensor.shape[-1] % 16)).to(torch.float8_e4m3fn)


def decode_attention_fwd(
    q, k_buffer, v_buffer, o, lse, req_to_token, b_seq_len, sm_scale, page_size=1
):
    for at, length in enumerate(b_seq_len.tolist()):
        tokens = torch.arange(length, device=q.device)
        slots = req_to_token[at].flatten()[tokens // page_size] * page_size + tokens % page_size
        k, v = (
            one.flatten(0, -3)[slots].float().repeat_interleave(q.shape[1] // one.shape[-2], 1)
            for one in (k_buffer, v_buffer)
        )
        scores = torch.einsum("hd,thd->ht", q[at].float(), k) * sm_scale
        o[at], lse[at] = torch.einsum("ht,thd->hd", scores.softmax(-1), v), scores.logsumexp(-1)


def hc_collapse_triton(x, pre_mix):
    return (x.float() * pre_mix[..., None]).sum(1).to(x.dtype)


def hc_expand(x, hc_mult):
    return x[:, None].repeat(1, hc_mult, 1)


def causal_conv1d_fn(
    x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state, activation
):
    out, width = torch.zeros_like(x), weight.shape[1]
    for at, (start, end) in enumerate(itertools.pairwise(query_start_loc.tolist())):
        if (line := int(cache_indices[at])) and end > start:
            history = torch.cat([conv_states[line] * has_initial_state[at], x[:, start:end]], 1)
            conv_states[line] = history[:, 1 - width :]
            y = (history.float().unfold(1, width, 1) * weight[:, None]).sum(-1) + bias[:, None]
            out[:, start:end] = F.silu(y) if activation else y
    return out


def fused_pre_fc_norms_split(inputs_embeds, hidden_states, emb_weight, hid_weight, eps):
    pairs = (inputs_embeds, emb_weight), (hidden_states, hid_weight)
    return tuple((_normed(x, eps) * (1 + weight.float())).to(x.dtype) for x, weight in pairs)


def lookup_norm(table, scales, hashes, vocab_start, vocab_end, gamma, dtype):
    found = (hashes >= vocab_start) & (hashes < vocab_end)
    rows = (hashes - vocab_start).where(found, 0).long()
    x = (table.float()[rows] * scales.float()[rows][..., None]).where(found[..., None], 0)
    return (_normed(x, FLOAT32_EPS) * gamma).to(dtype).flatten(1)


def gated_update(hidden, proj, hashes, key_norm, query_norm, pre_gamma, hc_scales):
    _, streams, width = hidden.shape
    keys, value = _normed(proj.unflatten(1, (streams + 1, width)), FLOAT32_EPS).split(streams, 1)
    score = (keys * key_norm * _normed(hidden, FLOAT32_EPS) * query_norm).sum(-1) / width**0.5
    gate = (score.sign() * score.abs().clamp_min(1e-6).sqrt()).sigmoid()
    update = (gate[..., None] + hc_scales) * value * pre_gamma
    return (hidden + update.where((hashes >= 0).any(-1)[:, None, None], 0)).to(hidden.dtype)


def w8a8_triton_block_scaled_mm(A, B, As, Bs, block_size, output_dtype):
    (rows, depth), (block_n, block_k) = B.shape, block_size
    a = A.float() * As.repeat_interleave(block_k, 1)[:, :depth]
    b = B.float() * Bs.repeat_interleave(block_n, 0).repeat_interleave(block_k, 1)[:rows, :depth]
    return (a @ b.T).to(output_dtype)


def _routed(scores, bias, topk, eps):
    ids = (scores + bias).argsort(dim=-1, descending=True, stable=True)[:, :topk]
    weights = scores.gather(1, ids)
    return weights / (weights.sum(-1, keepdim=True) + eps), ids


def dsv4_topk(
    gating_output, correction_bias, indices_dtype, routed_scaling_factor, is_padding=None
):
    weights, ids = _routed(F.softplus(gating_output).sqrt(), correction_bias, 6, 0)
    if is_padding is not None:
        weights, ids = weights.where(~is_padding[:, None], 0), ids.where(~is_padding[:, None], -1)
    return weights * routed_scaling_factor, ids.to(indices_dtype)


def fused_muse_spark_routing(
    gating_output,
    bias,
    topk,
    route_scale,
    router_output_multiplier=None,
    router_score_normalization="sigmoid",
    router_score_division_eps=None,
):
    logits = gating_output * (router_output_multiplier or 1)
    scores = logits.sigmoid() if router_score_normalization == "sigmoid" else logits.softmax(-1)
    weights, ids = _routed(scores, bias, topk, router_score_division_eps or 0)
    return weights * route_scale, ids.int()


def masked_amax_scale(
    x, quant_dtype, row_valid=None, num_valid=None, expert_num_tokens=None, rows_per_expert=None
):
    rows = torch.arange(len(x), device=x.device)
    if num_valid is not None:
        row_valid = rows < num_valid
    elif expert_num_tokens is not None:
        row_valid = rows % rows_per_expert < expert_num_tokens[rows // rows_per_expert]
    peak = x.float().abs().where(row_valid[:, None], 0).amax()
    return (peak / (127 if quant_dtype == torch.int8 else 448)).clamp_min(1e-10).reshape(1)


def _globalize_recv_topk_idx(recv_topk_idx, psum_recv_per_rank, rank_expert_offset, num_experts):
    ids = recv_topk_idx + rank_expert_offset
    received = torch.arange(len(ids), device=ids.device)[:, None] < psum_recv_per_rank[-1]
    return recv_topk_idx.copy_(ids.where((recv_topk_idx >= 0) & (ids < num_experts) & received, -1))


def fused_post_expert_finalize(
    routed,
    weight,
    topk_weights,
    eps,
    gain_center,
    weight_first,
    out,
    topk_ids=None,
    expert_map=None,
    permuted_idx=None,
):
    live = torch.ones_like(topk_weights, dtype=torch.bool)
    if permuted_idx is not None:
        routed, live = routed[permuted_idx], permuted_idx >= 0
    if expert_map is not None:
        live = live & (expert_map[topk_ids] >= 0)
    x = routed.float().where(live[..., None], 0)
    gain = 1 if weight is None else weight.float() + gain_center
    y = _normed(x * gain, eps) if weight_first else _normed(x, eps) * gain
    return out.copy_((y * topk_weights[..., None]).sum(1))


def fused_post_conv_gating(a, b, A_log, dt_bias, beta_scale=1.0):
    return -A_log.exp() * F.softplus(a.float() + dt_bias), b.float().sigmoid() * beta_scale


def unified_attention(
    q,
    k,
    v,
    out,
    cu_seqlens_q,
    seqused_k,
    softmax_scale,
    window_size,
    block_table,
    softcap,
    q_descale,
    k_descale,
    v_descale,
):
    """Causal."""

    def cached(cache, descale, at):
        rows = cache.float()[block_table[at]].flatten(0, 1)[: seqused_k[at]]
        rows = rows if descale is None else rows * descale[0, 0]
        return rows.repeat_interleave(q.shape[1] // rows.shape[1], 1)

    for at, (start, end) in enumerate(itertools.pairwise(cu_seqlens_q.tolist())):
        queries = q[start:end].float() * softmax_scale * (1 if q_descale is None else q_descale)
        scores = torch.einsum("qhd,khd->hqk", queries, cached(k, k_descale, at))
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        keys = torch.arange(scores.shape[-1], device=q.device)
        ahead = keys[len(keys) - (end - start) :, None] - keys
        hidden = (ahead < 0) | ((ahead > window_size[0]) & (window_size[0] >= 0))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        out[start:end] = torch.einsum("hqk,khd->qhd", weights, cached(v, v_descale, at))


def fused_embed_norm(input_ids, embed_table, chain_weight=None, eps=0.0):
    rows = embed_table[input_ids.flatten()]
    if chain_weight is None:
        return rows
    return rows, (_normed(rows, eps) * chain_weight.float()).to(rows.dtype)


def fused_eh_norm(positions, inputs_embeds, previous_hidden, enorm_w, hnorm_w, eps):
    embeds = _normed(inputs_embeds.where(positions[:, None] != 0, 0), eps) * enorm_w.float()
    hidden = _normed(previous_hidden, eps) * hnorm_w.float()
    return torch.cat([embeds, hidden], -1).to(previous_hidden.dtype)


def fused_embed_eh_norm(positions, input_ids, embed_table, previous_hidden, enorm_w, hnorm_w, eps):
    return fused_eh_norm(positions, embed_table[input_ids], previous_hidden, enorm_w, hnorm_w, eps)


def remap_topk_to_local(topk_ids, expert_map, out_dtype=torch.int64):
    return expert_map[topk_ids.clamp_min(0)].where(topk_ids >= 0, -1).to(out_dtype)


def gemma4_fused_routing_kernel_triton(gating_output, topk, per_expert_scale):
    ids = gating_output.argsort(dim=-1, descending=True, stable=True).narrow(1, 0, topk)
    weights = gating_output.float().gather(1, ids).softmax(-1)
    return weights * per_expert_scale[ids].float(), ids.int()


def _triton_nvfp4_quant_dequant(x, global_scale, block_size):
    blocks = x.float().unflatten(-1, (-1, block_size))
    scale = (global_scale * (blocks.abs().amax(-1, keepdim=True) * (1 / 6))).clamp(-448, 448)
    scale = scale.to(torch.float8_e4m3fn).float() / global_scale
    scaled = (blocks * scale.reciprocal().where(scale != 0, 0)).clamp(-6, 6)
    step = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    return ((scaled / step).round() * step * scale).flatten(1).to(x.dtype)
