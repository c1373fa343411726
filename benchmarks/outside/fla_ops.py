"""The activations, norms, losses and utilities of fla-core 0.6.2."""

import torch
import torch.nn.functional as F
from declaring import HEAD, bounded, declare, log_gates, rms, shaped, tensors
from fla.modules import activations
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.fused_cross_entropy import cross_entropy_loss
from fla.modules.fused_kl_div import fused_kl_div_loss
from fla.modules.fused_linear_cross_entropy import fused_linear_cross_entropy_loss
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.modules.norm.l2norm import l2norm
from fla.modules.norm.layernorm import group_norm, layer_norm, rms_norm
from fla.modules.rotary import rotary_embedding
from fla.modules.token_shift import token_shift
from fla.ops.utils import (
    chunk_global_cumsum,
    chunk_local_cumsum,
    logsumexp_fwd,
    matmul,
    mean_pooling,
    softmax_fwd,
)

CHUNK = 16


def short_convolution(x, weight):
    padded = F.pad(x, (0, 0, weight.shape[1] - 1, 0))
    return F.silu((padded.unfold(1, weight.shape[1], 1) * weight).sum(-1))


def rotated(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def kl_div(x, teacher, weight, teacher_weight):
    own, target = (x @ weight.T).log_softmax(-1), (teacher @ teacher_weight.T).log_softmax(-1)
    return F.kl_div(own, target, reduction="batchmean", log_target=True)


def sequence(make, rows, cols):
    return {"x": make.tensor(1, rows, cols, grad=True, contiguous=True)}


declare("fla_sigmoid", activations.sigmoid, torch.sigmoid, tensors("x"))
declare("fla_logsigmoid", activations.logsigmoid, F.logsigmoid, tensors("x"))
declare("fla_swish", activations.swish, F.silu, tensors("x"))
declare("fla_sqrelu", activations.sqrelu, lambda x: x.relu().square(), tensors("x"))
declare(
    "fla_elu_p1",
    activations.elu_p1,
    lambda x: torch.where(x > 0, x + 1, x.clamp(max=0).exp()),
    tensors("x"),
)
declare(
    "fla_fast_gelu",
    activations.fast_gelu_impl,
    lambda x: F.gelu(x, approximate="tanh"),
    tensors("x"),
)
declare("fla_sigmoidglu", activations.sigmoidglu, lambda a, b: a.sigmoid() * b, tensors("a", "b"))
declare("fla_swiglu", activations.swiglu, lambda a, b: F.silu(a) * b, tensors("a", "b"))
declare(
    "fla_swiglu_linear",
    activations.swiglu_linear,
    lambda x, y, weight, bias: F.linear(F.silu(x) * y, weight, bias),
    shaped(x=("rows", "cols"), y=("rows", "cols"), weight=(8, "cols"), bias=(8,)),
    dtypes=["bfloat16"],
)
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
declare(
    "fla_gated_rms_norm",
    lambda x, gate, weight: rms_norm_gated(x, gate, weight, None, eps=1e-6),
    lambda x, gate, weight: rms(x) * weight * F.silu(gate),
    tensors("x", "gate", "weight"),
)
declare(
    "fla_layer_norm",
    lambda x, weight, bias: layer_norm(x, weight, bias, eps=1e-5),
    lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
    tensors("x", "weight", "bias"),
)
declare(
    "fla_group_norm",
    lambda x, weight, bias: group_norm(
        x.flatten(1), weight.flatten(), bias.flatten(), num_groups=2
    ),
    lambda x, weight, bias: (F.layer_norm(x, x.shape[-1:]) * weight + bias).flatten(1),
    shaped(x=("rows", 2, "cols"), weight=(2, "cols"), bias=(2, "cols")),
)
declare(
    "fla_cross_entropy",
    lambda logits, index: cross_entropy_loss(logits, index)[0].to(logits.dtype),
    lambda logits, index: F.cross_entropy(logits, index, reduction="none"),
    lambda make, rows, cols: (
        tensors("logits")(make, rows, cols) | {"index": make.integers(rows, low=0, high=cols)}
    ),
)
declare(
    "fla_linear_cross_entropy",
    lambda *given: fused_linear_cross_entropy_loss(*given).float(),
    lambda x, target, weight: F.cross_entropy(x @ weight.T, target),
    lambda make, rows, cols: {
        "x": bounded(make, rows, 8),
        "target": make.integers(rows, low=0, high=cols),
        "weight": bounded(make, cols, 8),
    },
    result=torch.float32,
)
declare(
    "fla_kl_div",
    lambda *given: fused_kl_div_loss(*given).float(),
    kl_div,
    lambda make, rows, cols: {
        "x": bounded(make, rows, 8),
        "teacher": bounded(make, rows, 8, grad=False),
        "weight": bounded(make, cols, 8),
        "teacher_weight": bounded(make, cols, 8, grad=False),
    },
    result=torch.float32,
)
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
    "fla_rotary",
    rotary_embedding,
    rotated,
    lambda make, rows, cols: {
        "x": make.tensor(1, cols, rows, HEAD, grad=True, contiguous=True),
        "cos": make.tensor(cols, HEAD // 2, low=-1, high=1, contiguous=True),
        "sin": make.tensor(cols, HEAD // 2, low=-1, high=1, contiguous=True),
    },
)
declare(
    "fla_softmax",
    lambda x: softmax_fwd(x, dtype=x.dtype),
    lambda x: x.softmax(-1),
    tensors("x", grad=False),
)
declare(
    "fla_logsumexp",
    lambda x: logsumexp_fwd(x, dtype=x.dtype),
    lambda x: x.logsumexp(-1),
    tensors("x", grad=False),
)
declare(
    "fla_cumsum",
    lambda g: chunk_global_cumsum(g, output_dtype=g.dtype),
    lambda g: g.cumsum(1),
    lambda make, rows, cols: {"g": log_gates(make, 1, cols, rows, grad=False)},
)
declare(
    "fla_local_cumsum",
    lambda g: chunk_local_cumsum(g, CHUNK, output_dtype=g.dtype),
    lambda g: torch.cat([part.cumsum(1) for part in g.split(CHUNK, 1)], 1),
    lambda make, rows, cols: {"g": log_gates(make, 1, cols, rows, grad=False)},
)
declare(
    "fla_mean_pooling",
    lambda x: mean_pooling(x, CHUNK),
    lambda x: torch.stack([part.mean(1) for part in x.split(CHUNK, 1)], 1),
    shaped(x=(1, "cols", 2, "rows")),
)
declare(
    "fla_matmul",
    lambda a, b: matmul(a, b.T.contiguous()),
    lambda a, b: a @ b.T,
    tensors("a", "b", grad=False),
    dtypes=["float16", "bfloat16"],
)
