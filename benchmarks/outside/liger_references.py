"""What some of Liger's ops compute, in plain torch."""

import math

import torch
import torch.nn.functional as F


def group_norm(x, weight, bias, num_channels, num_groups, eps):
    return F.group_norm(x.float(), num_groups, weight.float(), bias.float(), eps).to(x.dtype)


def jsd(log_q, log_p):
    log_m = torch.logaddexp(log_p + math.log(0.5), log_q + math.log(0.5))
    terms = 0.5 * log_p.exp() * (log_p - log_m) + 0.5 * log_q.exp() * (log_q - log_m)
    return terms.sum() / len(terms)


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


def fused_neighborhood_attention(query, key, value, kernel_size, dilation, scale):
    at = torch.arange(query.shape[-2], device=query.device)
    apart = (at[:, None] - at).abs()
    near = (apart <= kernel_size // 2 * dilation) & (apart % dilation == 0)
    return F.scaled_dot_product_attention(query, key, value, near, scale=scale)


def strided_rope(q, k, cos, sin, rotary_dim, seq_dim):
    cos, sin = (table[:, None].unsqueeze(1 - seq_dim) for table in (cos, sin))

    def rotated(x):
        a, b = x[..., :rotary_dim].float().chunk(2, -1)
        parts = [a * cos - b * sin, b * cos + a * sin, x[..., rotary_dim:]]
        return torch.cat(parts, -1).to(x.dtype)

    return rotated(q), rotated(k)
