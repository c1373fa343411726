"""The attentions and recurrences of fla-core 0.6.2."""

import torch
import torch.nn.functional as F
from declaring import HEAD, SEQUENCE, declare, log_gates, shaped
from fla.ops.attn import parallel_attn
from fla.ops.based import parallel_based
from fla.ops.delta_rule import chunk_delta_rule, fused_recurrent_delta_rule
from fla.ops.forgetting_attn import parallel_forgetting_attn
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gla import chunk_gla, fused_recurrent_gla
from fla.ops.hgrn import chunk_hgrn, fused_recurrent_hgrn
from fla.ops.linear_attn import chunk_linear_attn, fused_recurrent_linear_attn
from fla.ops.rebased import parallel_rebased
from fla.ops.retention import chunk_retention, fused_recurrent_retention, parallel_retention
from fla.ops.rwkv6 import fused_recurrent_rwkv6
from fla.ops.simple_gla import chunk_simple_gla, fused_recurrent_simple_gla, parallel_simple_gla
from fla.ops.stickbreaking_attn import parallel_stickbreaking_attn


def scores_of(q, k):
    return torch.einsum("bthd,bshd->bhts", q, k) * HEAD**-0.5


def weighted(weights, v):
    return torch.einsum("bhts,bshd->bthd", weights.tril(), v)


def causal_attention(q, k, v):
    return F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True
    ).transpose(1, 2)


def forgetting_attention(q, k, v, g):
    total = g.cumsum(1).mT
    scores = torch.einsum("bthd,bshd->bhts", q, k) * HEAD**-0.5
    scores = scores + total[..., None] - total[..., None, :]
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return torch.einsum("bhts,bshd->bthd", scores.masked_fill(future, -torch.inf).softmax(-1), v)


def stick_breaking(q, k, v):
    scores = scores_of(q, k)
    kept = F.logsigmoid(-scores).tril(-1)
    nearer = F.pad(kept[..., 1:].flip(-1).cumsum(-1).flip(-1), (0, 1))
    return weighted((F.logsigmoid(scores) + nearer).exp().tril(-1), v)


def based(q, k, v):
    scores = scores_of(q, k)
    weights = (1 + scores + scores.square() / 2).tril()
    return weighted(weights / (weights.sum(-1, keepdim=True) + 1e-6), v)


def rebased(q, k, v):
    weights = (torch.einsum("bthd,bshd->bhts", q, k).square() / HEAD).tril()
    return torch.einsum("bhts,bshd->bthd", weights / (weights.sum(-1, keepdim=True) + 1e-5), v)


def decayed_attention(q, k, v, g=None):
    """The quadratic form of linear attention, with a scalar gate for each token."""
    scores = torch.einsum("bthd,bshd->bhts", q, k) * HEAD**-0.5
    if g is not None:
        total = g.cumsum(1).mT
        scores = scores * (total[..., None] - total[..., None, :]).tril().exp()
    return torch.einsum("bhts,bshd->bthd", scores.tril(), v)


def retention(q, k, v):
    """The first head decays by 1 - 2 ** -5 a token."""
    at = torch.arange(q.shape[1])
    decay = ((1 - 2**-5) ** (at[:, None] - at).clamp(min=0)).tril()
    return torch.einsum(
        "bhts,bshd->bthd", torch.einsum("bthd,bshd->bhts", q, k) * HEAD**-0.5 * decay, v
    )


def gated_linear_attention(q, k, v, g):
    state, outputs = q.new_zeros(1, 1, HEAD, HEAD), []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, :, None].exp() + k[:, t, :, :, None] * v[:, t, :, None]
        outputs.append((q[:, t, :, :, None] * state).sum(-2) * HEAD**-0.5)
    return torch.stack(outputs, 1)


def delta_rule(q, k, v, beta):
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    state, outputs = q.new_zeros(1, 1, HEAD, HEAD), []
    for t in range(q.shape[1]):
        key = k[:, t, :, :, None]
        state = state + key * (beta[:, t, :, None] * (v[:, t] - (state * key).sum(-2)))[:, :, None]
        outputs.append((q[:, t, :, :, None] * state).sum(-2) * HEAD**-0.5)
    return torch.stack(outputs, 1)


def gated_delta_rule(q, k, v, g, beta):
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    state, outputs = q.new_zeros(1, 1, HEAD, HEAD), []
    for t in range(q.shape[1]):
        key, state = k[:, t, :, :, None], state * g[:, t, :, None, None].exp()
        state = state + key * (beta[:, t, :, None] * (v[:, t] - (state * key).sum(-2)))[:, :, None]
        outputs.append((q[:, t, :, :, None] * state).sum(-2) * HEAD**-0.5)
    return torch.stack(outputs, 1)


def rwkv6(r, k, v, w, u):
    state, outputs = r.new_zeros(1, 1, HEAD, HEAD), []
    for t in range(r.shape[1]):
        update = k[:, t, :, :, None] * v[:, t, :, None, :]
        outputs.append((r[:, t, :, :, None] * (state + u[..., None] * update)).sum(-2))
        state = state * w[:, t, :, :, None].exp() + update
    return torch.stack(outputs, 1) * HEAD**-0.5


def recurrence(x, g):
    states = [x[:, 0] + 0 * g[:, 0]]
    for t in range(1, x.shape[1]):
        states.append(g[:, t].exp() * states[-1] + x[:, t])
    return torch.stack(states, 1)


def heads(make, length):
    return {name: make.tensor(1, length, 1, HEAD, grad=True, contiguous=True) for name in "qkv"}


def gated_heads(make, length):
    return heads(make, length) | {"g": make.tensor(1, length, 1, low=-5, high=0, grad=True)}


def with_beta(make, length):
    return heads(make, length) | {"beta": make.tensor(1, length, 1, low=0, high=1, grad=True)}


declare("fla_attention", parallel_attn, causal_attention, heads, **SEQUENCE)
declare(
    "fla_forgetting_attention",
    parallel_forgetting_attn,
    forgetting_attention,
    lambda make, length: heads(make, length) | {"g": log_gates(make, 1, length, 1)},
    **SEQUENCE,
)
declare(
    "fla_stick_breaking",
    lambda *qkv: parallel_stickbreaking_attn(*qkv)[0],
    stick_breaking,
    heads,
    **SEQUENCE,
)
declare("fla_based", parallel_based, based, heads, **SEQUENCE)
declare("fla_rebased", parallel_rebased, rebased, heads, **SEQUENCE)
declare(
    "fla_linear_attention",
    lambda q, k, v: chunk_linear_attn(q, k, v, normalize=False)[0],
    decayed_attention,
    heads,
    **SEQUENCE,
)
declare(
    "fla_recurrent_linear_attention",
    lambda *qkv: fused_recurrent_linear_attn(*qkv)[0],
    decayed_attention,
    heads,
    **SEQUENCE,
)
declare("fla_retention", lambda q, k, v: chunk_retention(q, k, v)[0], retention, heads, **SEQUENCE)
declare(
    "fla_parallel_retention", lambda *qkv: parallel_retention(*qkv)[0], retention, heads, **SEQUENCE
)
declare(
    "fla_recurrent_retention",
    lambda *qkv: fused_recurrent_retention(*qkv)[0],
    retention,
    heads,
    **SEQUENCE,
)
declare(
    "fla_simple_gla",
    lambda *qkvg: chunk_simple_gla(*qkvg)[0],
    decayed_attention,
    gated_heads,
    **SEQUENCE,
)
declare(
    "fla_parallel_simple_gla",
    lambda *given: parallel_simple_gla(*given)[0],
    decayed_attention,
    lambda make, length: heads(make, length) | {"g": log_gates(make, 1, length, 1)},
    **SEQUENCE,
)
declare(
    "fla_recurrent_simple_gla",
    lambda *given: fused_recurrent_simple_gla(*given)[0],
    lambda q, k, v, g: gated_linear_attention(q, k, v, g[..., None]),
    lambda make, length: heads(make, length) | {"g": log_gates(make, 1, length, 1)},
    **SEQUENCE,
)
declare(
    "fla_chunk_gla",
    lambda *given: chunk_gla(*given)[0],
    gated_linear_attention,
    lambda make, length: heads(make, length) | {"g": log_gates(make, 1, length, 1, HEAD)},
    **SEQUENCE,
)
declare(
    "fla_recurrent_gla",
    lambda *given: fused_recurrent_gla(*given)[0],
    gated_linear_attention,
    lambda make, length: heads(make, length) | {"g": log_gates(make, 1, length, 1, HEAD)},
    **SEQUENCE,
)
declare(
    "fla_delta_rule",
    lambda *given: chunk_delta_rule(*given, use_qk_l2norm_in_kernel=True)[0],
    delta_rule,
    with_beta,
    **SEQUENCE,
)
declare(
    "fla_recurrent_delta_rule",
    lambda *given: fused_recurrent_delta_rule(*given, use_qk_l2norm_in_kernel=True)[0],
    delta_rule,
    with_beta,
    **SEQUENCE,
)
declare(
    "fla_gated_delta_rule",
    lambda *given: chunk_gated_delta_rule(*given, use_qk_l2norm_in_kernel=True)[0],
    gated_delta_rule,
    lambda make, length: (
        heads(make, length)
        | {"g": log_gates(make, 1, length, 1)}
        | {"beta": make.tensor(1, length, 1, low=0, high=1, grad=True)}
    ),
    **SEQUENCE,
)
declare(
    "fla_recurrent_rwkv6",
    lambda *given: fused_recurrent_rwkv6(*given)[0],
    rwkv6,
    lambda make, length: (
        heads(make, length)
        | {"w": log_gates(make, 1, length, 1, HEAD), **shaped(u=(1, HEAD))(make)}
    ),
    **SEQUENCE,
)
declare(
    "fla_hgrn",
    lambda x, g: chunk_hgrn(x, g)[0],
    recurrence,
    lambda make, length: {
        "x": make.tensor(1, length, 8, grad=True),
        "g": make.tensor(1, length, 8, low=-5, high=0, grad=True),
    },
    **SEQUENCE,
)
declare(
    "fla_recurrent_hgrn",
    lambda x, g: fused_recurrent_hgrn(x, g)[0],
    recurrence,
    lambda make, rows, cols: {
        "x": make.tensor(1, rows, cols, grad=True, contiguous=True),
        "g": log_gates(make, 1, rows, cols),
    },
)
