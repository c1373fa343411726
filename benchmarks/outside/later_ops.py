"""Attentions, losses and embeddings of fla and Liger."""

import torch
import torch.nn.functional as F
from declaring import HEAD, SEQUENCE, declare, heads, log_gates, made, tensors
from fla.modules.fused_cross_entropy import cross_entropy_loss
from fla.modules.norm.layernorm import group_norm
from fla.modules.rotary import rotary_embedding
from fla.ops.based import parallel_based
from fla.ops.retention import fused_recurrent_retention
from fla.ops.simple_gla import parallel_simple_gla
from fla.ops.stickbreaking_attn import parallel_stickbreaking_attn
from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction
from liger_kernel.transformers import functional as liger
from liger_references import fused_neighborhood_attention, jsd


def scores_of(q, k):
    return torch.einsum("bthd,bshd->bhts", q, k) * HEAD**-0.5


def weighted(weights, v):
    return torch.einsum("bhts,bshd->bthd", weights.tril(), v)


def based(q, k, v):
    scores = scores_of(q, k)
    weights = (1 + scores + scores.square() / 2).tril()
    return weighted(weights / (weights.sum(-1, keepdim=True) + 1e-6), v)


def gated(q, k, v, g):
    total = g.cumsum(1).transpose(1, 2)
    return weighted(scores_of(q, k) * (total[..., None] - total[..., None, :]).tril().exp(), v)


def retention(q, k, v):
    return gated(q, k, v, q.new_full(q.shape[:-1], 1 - 2.0**-5).log())


def stick_breaking(q, k, v):
    scores = scores_of(q, k)
    kept = F.logsigmoid(-scores).tril(-1)
    nearer = F.pad(kept[..., 1:].flip(-1).cumsum(-1).flip(-1), (0, 1))
    return weighted((F.logsigmoid(scores) + nearer).exp().tril(-1), v)


def rotated(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def with_indices(name, make, rows, cols, *, of_rows):
    count, high = (cols, rows) if of_rows else (rows, cols)
    return tensors(name)(make, rows, cols) | {"index": make.integers(count, low=0, high=high)}


declare("fla_based", parallel_based, based, heads, **SEQUENCE)
declare(
    "fla_recurrent_retention",
    lambda *qkv: fused_recurrent_retention(*qkv)[0],
    retention,
    heads,
    **SEQUENCE,
)
declare(
    "fla_parallel_simple_gla",
    lambda *given: parallel_simple_gla(*given)[0],
    gated,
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
    "fla_cross_entropy",
    lambda logits, index: cross_entropy_loss(logits, index)[0].to(logits.dtype),
    lambda logits, index: F.cross_entropy(logits, index, reduction="none"),
    lambda make, rows, cols: with_indices("logits", make, rows, cols, of_rows=False),
)
declare(
    "fla_group_norm",
    lambda x, weight, bias: group_norm(
        x.flatten(1), weight.flatten(), bias.flatten(), num_groups=2
    ),
    lambda x, weight, bias: (F.layer_norm(x, x.shape[-1:]) * weight + bias).flatten(1),
    made(x=("rows", 2, "cols"), weight=(2, "cols"), bias=(2, "cols")),
)
declare(
    "liger_jsd",
    lambda x, y: liger.liger_jsd(*(one.float().log_softmax(-1) for one in (x, y))).to(x.dtype),
    lambda x, y: jsd(x.log_softmax(-1), y.log_softmax(-1)),
    lambda make, rows, cols: (
        tensors("x")(make, rows, cols) | tensors("y", grad=False)(make, rows, cols)
    ),
)
declare(
    "liger_embedding",
    LigerEmbeddingFunction.apply,
    lambda table, index: table[index],
    lambda make, rows, cols: with_indices("table", make, rows, cols, of_rows=True),
)
declare(
    "liger_neighborhood_attention",
    liger.liger_fused_neighborhood_attention,
    lambda *qkv: fused_neighborhood_attention(*qkv, 7, 1, None),
    made(**dict.fromkeys("qkv", (1, 2, "length", HEAD))),
    **SEQUENCE,
)
