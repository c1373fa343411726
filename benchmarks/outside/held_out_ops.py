"""Ops that were chosen after the judge's rules were fixed."""

import torch
import torch.nn.functional as F
from declaring import HEAD, SEQUENCE, declare, heads, log_gates, rms, tensors
from fla.modules import activations
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.token_shift import token_shift
from fla.ops.forgetting_attn import parallel_forgetting_attn
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gla import fused_recurrent_gla
from liger_kernel.transformers import functional as liger


def forgetting_attention(q, k, v, g):
    total = g.cumsum(1).mT
    scores = torch.einsum("bthd,bshd->bhts", q, k) * HEAD**-0.5
    scores = scores + total[..., None] - total[..., None, :]
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return torch.einsum("bhts,bshd->bthd", scores.masked_fill(future, -torch.inf).softmax(-1), v)


def gated_linear_attention(q, k, v, g):
    state, outputs = q.new_zeros(1, 1, HEAD, HEAD), []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, :, None].exp() + k[:, t, :, :, None] * v[:, t, :, None]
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


def short_convolution(x, weight):
    padded = F.pad(x, (0, 0, weight.shape[1] - 1, 0))
    return F.silu((padded.unfold(1, weight.shape[1], 1) * weight).sum(-1))


def sequence(make, rows, cols):
    return {"x": make.tensor(1, rows, cols, grad=True, contiguous=True)}


def log_probabilities(make, rows, cols):
    return tensors("x", low=-12, high=0)(make, rows, cols) | {
        "target": make.tensor(rows, cols, low=-12, high=0, contiguous=True)
    }


declare("fla_swish", activations.swish, F.silu, tensors("x"))
declare("fla_sigmoidglu", activations.sigmoidglu, lambda a, b: a.sigmoid() * b, tensors("a", "b"))
declare("fla_token_shift", token_shift, lambda x: F.pad(x, (0, 0, 1, -1)) - x, sequence)
declare(
    "fla_causal_conv1d",
    lambda x, weight: causal_conv1d(x, weight, activation="silu")[0],
    short_convolution,
    lambda make, rows, cols: (
        sequence(make, rows, cols) | {"weight": make.tensor(cols, 4, grad=True, contiguous=True)}
    ),
)
declare(
    "fla_forgetting_attention",
    parallel_forgetting_attn,
    forgetting_attention,
    lambda make, length: heads(make, length) | {"g": log_gates(make, 1, length, 1)},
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
    "liger_kl_div",
    lambda x, target: liger.liger_kl_div(x, target, reduction="batchmean", log_target=True).to(
        x.dtype
    ),
    lambda x, target: F.kl_div(x, target, reduction="batchmean", log_target=True),
    log_probabilities,
)
declare(
    "liger_poly_norm",
    lambda x, weights, bias: liger.liger_poly_norm(x, weights, bias, in_place=False),
    lambda x, w, bias: w[0] * rms(x**3) + w[1] * rms(x**2) + w[2] * rms(x) + bias,
    lambda make, rows, cols: (
        tensors("x")(make, rows, cols)
        | {"weights": make.tensor(3, grad=True, contiguous=True)}
        | {"bias": make.tensor(grad=True, contiguous=True)}
    ),
)
declare(
    "liger_modulated_rms_norm",
    lambda x, weight, scale: liger.liger_modulated_rms_norm(x, weight, scale, in_place=False),
    lambda x, weight, scale: rms(x) * weight * (1 + scale),
    tensors("x", "weight", "scale"),
)
