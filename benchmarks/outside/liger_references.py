"""What some of Liger's autograd Functions compute, in plain torch, for `capture --reference`."""

import math

import torch
import torch.nn.functional as F


def dyt(x, alpha, gamma, beta):
    y = gamma.float() * torch.tanh(alpha.float() * x.float())
    return (y if beta is None else y + beta.float()).to(x.dtype)


def softmax(x):
    return x.softmax(-1)


def sparsemax(x, dim):
    z = x.float().movedim(dim, -1)
    sums = z.sort(descending=True).values.cumsum(-1)
    threshold = ((sums - 1) / torch.arange(1, z.shape[-1] + 1, device=x.device)).amax(-1, True)
    return (z - threshold).relu().movedim(-1, dim).to(x.dtype)


def relu_squared(x):
    return x.relu().square()


def poly_norm(x, weight, bias, eps=1e-6):
    powers = (F.rms_norm(x.float() ** (3 - at), x.shape[-1:], eps=eps) for at in range(3))
    return (sum(w * one for w, one in zip(weight.float(), powers, strict=True)) + bias).to(x.dtype)


def layer_norm(x, weight, bias, eps):
    return F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), eps).to(x.dtype)


def group_norm(x, weight, bias, num_channels, num_groups, eps):
    return F.group_norm(x.float(), num_groups, weight.float(), bias.float(), eps).to(x.dtype)


def geglu(a, b):
    return F.gelu(a, approximate="tanh") * b


def rms_norm(x, weight, eps, offset=0.0):
    y = F.rms_norm(x.float(), x.shape[-1:], eps=eps)
    return (y if weight is None else y * (weight.float() + offset)).to(x.dtype)


def swiglu(a, b):
    return F.silu(a) * b


def fused_add_rms_norm(x, residual, weight, eps, offset=0.0):
    total = x + residual
    return rms_norm(total, weight, eps, offset), total


def modulated_rms_norm(x, weight, scale, shift, eps, offset=0.0):
    y = rms_norm(x.float(), weight, eps, offset).reshape(len(scale), -1, x.shape[-1])
    y = y * (1 + scale.float()[:, None])
    return (y if shift is None else y + shift[:, None]).reshape(x.shape).to(x.dtype)


def _reduced(terms, reduction):
    counts = {"sum": 1, "mean": terms.numel(), "batchmean": len(terms)}
    return terms if reduction == "none" else terms.sum() / counts[reduction]


def kl_div(y_pred, y_true, reduction, log_target, eps):
    p, q = y_pred.float(), y_true.float()
    terms = q.exp() * (q - p) if log_target else q * (q.clamp(min=eps).log() - p)
    return _reduced(terms, reduction)


def tvd(p, q, reduction):
    return _reduced((p.float() - q.float()).abs() / 2, reduction)


def jsd(_input, target, beta=0.5):
    log_q, log_p = _input.float(), target.float()
    if beta in (0, 1):
        return kl_div(*(log_p, log_q)[:: 1 if beta else -1], "batchmean", True, 0).to(_input.dtype)
    log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log(1 - beta))
    terms = beta * log_p.exp() * (log_p - log_m) + (1 - beta) * log_q.exp() * (log_q - log_m)
    return _reduced(terms, "batchmean").to(_input.dtype)


def cross_entropy(_input, target, reduction):
    return F.cross_entropy(_input.float(), target, reduction=reduction).to(_input.dtype)


def fused_linear_cross_entropy(_input, weight, target, bias, reduction):
    return F.cross_entropy(F.linear(_input, weight, bias).float(), target, reduction=reduction)


def _log_probabilities(x, weight, temperature):
    return (F.linear(x.float(), weight.float()) / temperature).log_softmax(-1)


def fused_linear_jsd(
    student_input, student_weight, teacher_input, teacher_weight, jsd_beta, temperature
):
    student = _log_probabilities(student_input, student_weight, temperature)
    teacher = _log_probabilities(teacher_input, teacher_weight, temperature).detach()
    return jsd(student, teacher, jsd_beta)


def fused_linear_kl_div(student_input, student_weight, target, reduction, temperature, eps):
    student = _log_probabilities(student_input, student_weight, temperature)
    return kl_div(student, target, reduction, False, eps)


def rope(q, k, cos, sin):
    """The kernel reads only the first half of each table, which the second repeats."""
    cos, sin = (table.float().chunk(2, -1)[0][:, None] for table in (cos, sin))

    def rotated(x):
        a, b = x.float().chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    return rotated(q), rotated(k)


def qwen2vl_mrope(q, k, cos, sin, mrope_section):
    def merged(table):
        parts = table.split([*mrope_section] * 2, -1)
        return torch.cat([part[at % 3] for at, part in enumerate(parts)], -1)

    return rope(q, k, merged(cos), merged(sin))


def llama4_rope(q, k, freqs_cis):
    def rotated(x):
        pairs = torch.view_as_complex(x.float().contiguous().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * freqs_cis[:, :, None]).flatten(-2).to(x.dtype)

    return rotated(q), rotated(k)


def attn_res(values, w_query, w_norm, eps):
    scores = (rms_norm(values.float(), w_norm, eps) * w_query).sum(-1, keepdim=True)
    return (scores.softmax(0) * values).sum(0).to(values.dtype)


def multi_token_attention(scores, weight, bias, padding, groups):
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    past = weight.shape[-2] - 1
    weights = F.pad(scores.masked_fill(future, -torch.inf).softmax(-1), (0, 0, past, 0))
    return F.conv2d(weights, weight, bias, padding=(0, padding), groups=groups).tril()


def fused_neighborhood_attention(query, key, value, kernel_size, dilation, scale):
    at = torch.arange(query.shape[-2], device=query.device)
    apart = (at[:, None] - at).abs()
    near = (apart <= kernel_size // 2 * dilation) & (apart % dilation == 0)
    return F.scaled_dot_product_attention(query, key, value, near, scale=scale)


def mhc_pre(x, h_pre):
    return (x.float() * h_pre[..., None]).sum(-2).to(x.dtype)


def mhc_post_res(x, f_out, h_post, h_res):
    return (h_res @ x.float() + h_post[..., None] * f_out[..., None, :]).to(x.dtype)


def strided_rope(q, k, cos, sin, rotary_dim, seq_dim):
    cos, sin = (table[:, None].unsqueeze(1 - seq_dim) for table in (cos, sin))

    def rotated(x):
        a, b = x[..., :rotary_dim].float().chunk(2, -1)
        parts = [a * cos - b * sin, b * cos + a * sin, x[..., rotary_dim:]]
        return torch.cat(parts, -1).to(x.dtype)

    return rotated(q), rotated(k)
