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
