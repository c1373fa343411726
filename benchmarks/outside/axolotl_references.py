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
