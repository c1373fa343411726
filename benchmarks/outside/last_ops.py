"""Activations, utilities and recurrences of fla, and two mixing ops of Liger."""

import torch
import torch.nn.functional as F
from declaring import HEAD, SEQUENCE, declare, heads, log_gates, made, rms, tensors
from fla.modules import activations
from fla.ops.linear_attn import fused_recurrent_linear_attn
from fla.ops.rwkv6 import fused_recurrent_rwkv6
from fla.ops.utils import chunk_local_cumsum, logsumexp_fwd, matmul, mean_pooling
from liger_kernel.transformers import functional as liger

CHUNK = 16


def causal_products(q, k, v):
    scores = torch.einsum("bthd,bshd->bhts", q, k).tril() * HEAD**-0.5
    return torch.einsum("bhts,bshd->bthd", scores, v)


def rwkv6(r, k, v, w, u):
    state, outputs = r.new_zeros(1, 1, HEAD, HEAD), []
    for t in range(r.shape[1]):
        update = k[:, t, :, :, None] * v[:, t, :, None, :]
        outputs.append((r[:, t, :, :, None] * (state + u[..., None] * update)).sum(-2))
        state = state * w[:, t, :, :, None].exp() + update
    return torch.stack(outputs, 1) * HEAD**-0.5


def over_depth(values, query, weight):
    scores = (rms(values) * weight * query).sum(-1).softmax(0)
    return (scores[..., None] * values).sum(0)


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
declare(
    "fla_logsumexp",
    lambda x: logsumexp_fwd(x, dtype=x.dtype),
    lambda x: x.logsumexp(-1),
    tensors("x", grad=False),
)
declare(
    "fla_matmul",
    lambda a, b: matmul(a, b.T.contiguous()),
    lambda a, b: a @ b.T,
    tensors("a", "b", grad=False),
    dtypes=["float16", "bfloat16"],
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
    made(x=(1, "cols", 2, "rows")),
)
declare(
    "fla_recurrent_linear_attention",
    lambda *qkv: fused_recurrent_linear_attn(*qkv)[0],
    causal_products,
    heads,
    **SEQUENCE,
)
declare(
    "fla_recurrent_rwkv6",
    lambda *given: fused_recurrent_rwkv6(*given)[0],
    rwkv6,
    lambda make, length: (
        heads(make, length) | {"w": log_gates(make, 1, length, 1, HEAD), **made(u=(1, HEAD))(make)}
    ),
    **SEQUENCE,
)
declare(
    "liger_attn_res",
    liger.liger_attn_res,
    over_depth,
    made(values=(3, 1, "rows", "cols"), query=("cols",), weight=("cols",)),
)
declare(
    "liger_mhc_post_res",
    lambda x, out, post, mix: liger.liger_mhc_post_res(x, out, post.float(), mix.float()).to(
        x.dtype
    ),
    lambda x, out, post, mix: mix @ x + post[..., None] * out[..., None, :],
    made(
        x=(1, "rows", 4, "cols"),
        out=(1, "rows", "cols"),
        post=(1, "rows", 4),
        mix=(1, "rows", 4, 4),
    ),
)
