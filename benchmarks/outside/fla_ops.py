"""Ops of fla-core."""

import torch
import torch.nn.functional as F
from declaring import HEAD, SEQUENCE, declare, heads, rms, tensors
from fla.modules import activations
from fla.modules.norm.l2norm import l2norm
from fla.modules.norm.layernorm import rms_norm
from fla.ops.hgrn import chunk_hgrn
from fla.ops.linear_attn import chunk_linear_attn
from fla.ops.simple_gla import chunk_simple_gla


def gated_heads(make, length):
    return heads(make, length) | {"g": make.tensor(1, length, 1, low=-5, high=0, grad=True)}


def decayed_attention(q, k, v, g=None):
    """The quadratic form of linear attention, with a scalar gate for each token."""
    scores = torch.einsum("bthd,bshd->bhts", q, k) * HEAD**-0.5
    if g is not None:
        total = g.cumsum(1).mT
        scores = scores * (total[..., None] - total[..., None, :]).tril().exp()
    return torch.einsum("bhts,bshd->bthd", scores.tril(), v)


def recurrence(x, g):
    states = [x[:, 0] + 0 * g[:, 0]]
    for t in range(1, x.shape[1]):
        states.append(g[:, t].exp() * states[-1] + x[:, t])
    return torch.stack(states, 1)


declare(
    "fla_l2norm",
    l2norm,
    lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6),
    tensors("x"),
)
declare(
    "fla_rms_norm",
    lambda x, weight: rms_norm(x, weight, None, eps=1e-6),
    lambda x, weight: rms(x) * weight,
    tensors("x", "weight"),
)
declare("fla_logsigmoid", activations.logsigmoid, F.logsigmoid, tensors("x"))
declare(
    "fla_linear_attention",
    lambda q, k, v: chunk_linear_attn(q, k, v, normalize=False)[0],
    decayed_attention,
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
    "fla_hgrn",
    lambda x, g: chunk_hgrn(x, g)[0],
    recurrence,
    lambda make, length: {
        "x": make.tensor(1, length, 8, grad=True),
        "g": make.tensor(1, length, 8, low=-5, high=0, grad=True),
    },
    **SEQUENCE,
)
