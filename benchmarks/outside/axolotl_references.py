"""What some of Axolotl's kernels compute, in plain torch, for `capture --reference`."""

import torch
import torch.nn.functional as F


def _normed(x, eps):
    return x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()


def swiglu_forward(gate, up):
    return (F.silu(gate.float()) * up.float()).to(gate.dtype)


def swiglu_backward(grad_output, gate, up):
    grad, x, y = grad_output.float(), gate.float(), up.float()
    slope = x.sigmoid() * (1 + x * (1 - x.sigmoid()))
    results = F.silu(x) * y, grad * y * slope, grad * F.silu(x)
    return tuple(a.copy_(b) for a, b in zip((grad_output, gate, up), results, strict=True))


def fused_log_softmax_gather(logits, labels):
    return logits.float().log_softmax(-1).gather(-1, labels[..., None])[..., 0]


def fused_cosine_similarity(a, b):
    a, b = a.float(), b.float()
    return (a * b).sum(-1) / (a.norm(dim=-1) * b.norm(dim=-1)).clamp_min(1e-8)


def rms_norm_gated(X, G, W, eps, offset=0.0):
    return (_normed(X, eps) * (W.float() + offset) * F.silu(G.float())).to(X.dtype)


def fused_rms_norm_rope(x, weight, cos, sin, eps=1e-6, unit_offset=False):
    y, width = _normed(x, eps) * (weight.float() + unit_offset), cos.shape[-1]
    first, second = y[..., :width].chunk(2, -1)
    turned = y[..., :width] * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]
    return torch.cat([turned, y[..., width:]], -1).to(x.dtype)


def _softmax_with_sinks(scores, sinks):
    column = sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]


def _window_scores(q, k, scale, window):
    scores = q.float() @ k.float().mT * (scale or q.shape[-1] ** -0.5)
    rows, cols = (torch.arange(n, device=q.device) for n in scores.shape[-2:])
    ahead = rows[:, None] - cols
    return scores.masked_fill((ahead < 0) | (ahead >= window), -torch.inf)


def sliding_attn(q, k, v, sinks, scale=None, sliding_window=128):
    weights = _softmax_with_sinks(_window_scores(q, k, scale, sliding_window), sinks)
    return (weights @ v.float()).to(q.dtype)


def geglu_forward(gate, up):
    return (F.gelu(gate.float()) * up.float()).to(gate.dtype)


def geglu_backward(grad_output, gate, up):
    grad, x, y = grad_output.float(), gate.float(), up.float()
    slope = torch.special.ndtr(x) + x * (-x * x / 2).exp() / (2 * torch.pi) ** 0.5
    results = F.gelu(x) * y, grad * y * slope, grad * F.gelu(x)
    return tuple(a.copy_(b) for a, b in zip((grad_output, gate, up), results, strict=True))


def fused_reinforce_loss(per_token_logps, advantages, action_mask):
    mask = action_mask.float()
    return (-per_token_logps.float() * advantages * mask).sum() / mask.sum().clamp_min(1)


def fused_diversity_penalty(embeddings):
    count = embeddings.shape[1]
    itself = torch.eye(count, dtype=torch.bool, device=embeddings.device)
    products = (embeddings.float() @ embeddings.float().mT).masked_fill(itself, 0)
    return products.sum(-1) / max(count - 1, 1)


def fused_rms_norm_noscale(x, eps=1e-6):
    return _normed(x, eps).to(x.dtype)


def csa_attn(q, kv_slide, kv_comp, block_bias, sinks, scale=None, sliding_window=128):
    near = _window_scores(q, kv_slide, scale, sliding_window)
    far = q.float() @ kv_comp.float().mT * (scale or q.shape[-1] ** -0.5) + block_bias.float()
    weights = _softmax_with_sinks(torch.cat([near, far], -1), sinks)
    return (weights @ torch.cat([kv_slide, kv_comp], 2).float()).to(q.dtype)


def _log_counts(indices, size):
    """As a bias, a key that is chosen twice counts twice, and one that is not chosen is masked."""
    chosen = indices[..., None] == torch.arange(size, device=indices.device)
    return chosen.sum(-2).float().log()[:, None]


def csa_attn_topk(q, kv_slide, kv_comp, topk_idx, sinks, scale=None, sliding_window=128):
    bias = _log_counts(topk_idx, kv_comp.shape[2])
    return csa_attn(q, kv_slide, kv_comp, bias, sinks, scale, sliding_window)


def mla_absorb_attn(q_abs, k_shared, topk_idx, scale, q_offset=0):
    """The first 512 columns of a key are its value. A query with no key in its past gives zeros."""
    positions = torch.arange(q_abs.shape[2], device=q_abs.device)[:, None] + q_offset
    bias = _log_counts(topk_idx.masked_fill(topk_idx > positions, -1), k_shared.shape[1])
    has_keys = bias.isfinite().any(-1, keepdim=True)
    keys = k_shared.float()[:, None]
    weights = (q_abs.float() @ keys.mT * scale + bias.where(has_keys, 0)).softmax(-1) * has_keys
    return (weights @ keys.narrow(-1, 0, 512)).to(q_abs.dtype)


def apply_relu2(x):
    return x.relu().square()


def triton_dora_scale(W, W_quant, A, B, s, magnitude, dtype):
    merged = W.float() + s * (B.float() @ A.float())
    return (magnitude.float() * (merged.square().sum(1) + 1e-12).rsqrt()).to(dtype)


def flash_d512(q, k, v, causal=True):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def group(A, sorted_expert_idxs, fan_out=1):
    return A[sorted_expert_idxs // fan_out]


def scatter2scatter(X, W, sorted_expert_idxs, sorted_scattered_idxs, k):
    rows = group(X, sorted_scattered_idxs, k).float()
    every = torch.einsum("lk,ekn->len", rows, W.float())
    own = every[torch.arange(len(rows), device=X.device), sorted_expert_idxs]
    return torch.zeros_like(own).index_copy(0, sorted_scattered_idxs.long(), own).to(X.dtype)


def _per_expert(lora_A, lora_B, experts):
    """As [experts, rank, inputs] and [experts, outputs, rank]."""
    down, up = (
        lora_A.float().unflatten(0, (experts, -1)),
        lora_B.float().unflatten(1, (experts, -1)),
    )
    return down, up.transpose(0, 1)


def scatter2scatter_lora(
    X, W, sorted_expert_idxs, sorted_scattered_idxs, k, lora_A, lora_B, scaling
):
    down, up = _per_expert(lora_A, lora_B, len(W))
    merged = W.float() + scaling * (up @ down).mT
    return scatter2scatter(X, merged, sorted_expert_idxs, sorted_scattered_idxs, k)


def group_bwd_lora(DY, X, lora_A, lora_B, expert_offsets, E, scaling):
    down, up = _per_expert(lora_A, lora_B, E)
    expert = torch.bucketize(torch.arange(len(X), device=X.device), expert_offsets, right=True)
    own = expert == torch.arange(E, device=X.device)[:, None]
    merged = scaling * (DY.float() * own[..., None]).mT @ X.float()
    d_down, d_up = (up.mT @ merged).flatten(0, 1), (merged @ down.mT).transpose(0, 1).flatten(1)
    return d_down.to(lora_A.dtype), d_up.to(lora_B.dtype)
