"""What some of vLLM's Triton ops compute, in plain torch, for `capture --reference`."""

import torch
import torch.nn.functional as F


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
