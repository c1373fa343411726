"""Ops of liger-kernel 0.8.7."""

import torch
import torch.nn.functional as F
from declaring import HEAD, SEQUENCE, bounded, declare, rms, shaped, tensors
from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction
from liger_kernel.ops.llama4_rope import LigerLlama4RopeFunction
from liger_kernel.ops.rope import LigerStridedRopeFunction
from liger_kernel.transformers import functional as liger
from liger_references import (
    fused_neighborhood_attention,
    jsd,
    llama4_rope,
    qwen2vl_mrope,
    strided_rope,
)

import kernelgauge as kg

SECTIONS = [4, 6, 6]


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def over_depth(values, query, weight):
    scores = (rms(values) * weight * query).sum(-1).softmax(0)
    return (scores[..., None] * values).sum(0)


def on_copies(kernel):
    """Wrap a kernel that rotates q and k, and their gradients, in place."""
    return lambda q, k, *rest: [result * 1 for result in kernel(q.clone(), k.clone(), *rest)]


def with_alpha(make, rows, cols):
    return tensors("x", "weight", "bias")(make, rows, cols) | {
        "alpha": make.tensor(1, grad=True, contiguous=True)
    }


def log_probabilities(make, rows, cols):
    return tensors("x", low=-12, high=0)(make, rows, cols) | {
        "target": make.tensor(rows, cols, low=-12, high=0, contiguous=True)
    }


def with_angles(make, length):
    halves = {name: make.tensor(1, length, HEAD // 2, low=-1, high=1) for name in ("cos", "sin")}
    return {name: make.tensor(1, 2, length, HEAD, grad=True, contiguous=True) for name in "qk"} | {
        name: half.repeat(1, 1, 2) for name, half in halves.items()
    }


def queries_and_keys(make, *shape):
    return {name: make.tensor(*shape, HEAD, grad=True, contiguous=True) for name in "qk"}


def tables(make, *shape):
    return {name: bounded(make, *shape, grad=False) for name in ("cos", "sin")}


def streams(make, rows, cols):
    return {
        "x": make.tensor(1, rows, 4, cols, grad=True, contiguous=True),
        "h": make.tensor(1, rows, 4, low=0, high=1, grad=True, contiguous=True),
    }


declare("liger_softmax", liger.liger_softmax, lambda x: x.softmax(-1), tensors("x"))
declare("liger_relu_squared", liger.liger_relu_squared, lambda x: x.relu().square(), tensors("x"))
declare(
    "liger_swiglu",
    liger.liger_swiglu,
    lambda a, b: F.silu(a) * b,
    tensors("a", "b"),
    clobbers=["a", "b"],
)
declare(
    "liger_geglu",
    liger.liger_geglu,
    lambda a, b: F.gelu(a, approximate="tanh") * b,
    tensors("a", "b"),
    clobbers=["a", "b"],
)
declare(
    "liger_dyt",
    lambda x, weight, bias, alpha: liger.liger_dyt(x, alpha, weight, bias),
    lambda x, weight, bias, alpha: weight * torch.tanh(alpha * x) + bias,
    with_alpha,
)
declare(
    "liger_rms_norm",
    lambda x, weight: liger.liger_rms_norm(x, weight, 1e-6, in_place=False),
    lambda x, weight: rms(x) * weight,
    tensors("x", "weight"),
)
declare(
    "liger_add_rms_norm",
    lambda x, residual, weight: liger.liger_fused_add_rms_norm(
        x, residual, weight, 1e-6, in_place=False
    ),
    lambda x, residual, weight: (rms(x + residual) * weight, x + residual),
    tensors("x", "residual", "weight"),
)
declare(
    "liger_modulated_rms_norm",
    lambda x, weight, scale: liger.liger_modulated_rms_norm(x, weight, scale, in_place=False),
    lambda x, weight, scale: rms(x) * weight * (1 + scale),
    tensors("x", "weight", "scale"),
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
    "liger_layer_norm",
    lambda x, weight, bias: liger.liger_layer_norm(x, weight, bias, 1e-5),
    lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
    tensors("x", "weight", "bias"),
)
declare(
    "liger_cross_entropy",
    liger.liger_cross_entropy,
    F.cross_entropy,
    lambda make, rows, cols: {
        **tensors("logits")(make, rows, cols),
        "target": make.integers(rows, low=0, high=cols),
    },
    clobbers=["logits"],
)
declare(
    "liger_linear_cross_entropy",
    lambda x, weight, target: liger.liger_fused_linear_cross_entropy(x, weight, target).to(x.dtype),
    lambda x, weight, target: F.cross_entropy(x @ weight.T, target),
    lambda make, rows, cols: {
        "x": make.tensor(rows, HEAD, grad=True, low=-1, high=1, contiguous=True),
        "weight": make.tensor(cols, HEAD, grad=True, low=-1, high=1, contiguous=True),
        "target": make.integers(rows, low=0, high=cols),
    },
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
    "liger_tvd",
    lambda p, q: liger.liger_tvd(p, q, reduction="batchmean").to(p.dtype),
    lambda p, q: (p - q).abs().sum() / (2 * len(p)),
    lambda make, rows, cols: (
        tensors("p", low=0, high=1)(make, rows, cols)
        | tensors("q", grad=False, low=0, high=1)(make, rows, cols)
    ),
)
declare(
    "liger_jsd",
    lambda x, y: liger.liger_jsd(x.float().log_softmax(-1), y.float().log_softmax(-1)).to(x.dtype),
    lambda x, y: jsd(x.log_softmax(-1), y.log_softmax(-1)),
    lambda make, rows, cols: (
        tensors("x")(make, rows, cols) | tensors("y", grad=False)(make, rows, cols)
    ),
)
declare(
    "liger_embedding",
    LigerEmbeddingFunction.apply,
    lambda table, index: table[index],
    lambda make, rows, cols: (
        tensors("table")(make, rows, cols) | {"index": make.integers(cols, low=0, high=rows)}
    ),
)
declare(
    "liger_rope",
    liger.liger_rope,
    lambda q, k, cos, sin: (rotated(q, cos, sin), rotated(k, cos, sin)),
    with_angles,
    SEQUENCE["params"],
    clobbers=["q", "k", kg.UPSTREAM],
)
declare(
    "liger_strided_rope",
    LigerStridedRopeFunction.apply,
    lambda *given: strided_rope(*given, HEAD, 0),
    lambda make, rows, cols: queries_and_keys(make, cols, 1, rows) | tables(make, cols, HEAD // 2),
)
declare(
    "liger_llama4_rope",
    on_copies(
        lambda q, k, *parts: LigerLlama4RopeFunction.apply(
            q, k, torch.complex(*(part.float() for part in parts))
        )
    ),
    lambda q, k, *parts: list(llama4_rope(q, k, torch.complex(*parts))),
    lambda make, rows, cols: (
        queries_and_keys(make, 1, cols, rows) | tables(make, 1, cols, HEAD // 2)
    ),
)
declare(
    "liger_qwen2vl_mrope",
    on_copies(lambda *given: liger.liger_qwen2vl_mrope(*given, SECTIONS)),
    lambda *given: list(qwen2vl_mrope(*given, SECTIONS)),
    lambda make, rows, cols: queries_and_keys(make, 1, rows, cols) | tables(make, 3, 1, cols, HEAD),
)
declare(
    "liger_neighborhood_attention",
    liger.liger_fused_neighborhood_attention,
    lambda *qkv: fused_neighborhood_attention(*qkv, 7, 1, None),
    shaped(**dict.fromkeys("qkv", (1, 2, "length", HEAD))),
    **SEQUENCE,
)
declare(
    "liger_attn_res",
    liger.liger_attn_res,
    over_depth,
    shaped(values=(3, 1, "rows", "cols"), query=("cols",), weight=("cols",)),
)
declare(
    "liger_mhc_pre",
    lambda x, h: liger.liger_mhc_pre(x, h.float()).to(x.dtype),
    lambda x, h: (x * h[..., None]).sum(-2),
    streams,
)
declare(
    "liger_mhc_post_res",
    lambda x, out, post, mix: liger.liger_mhc_post_res(x, out, post.float(), mix.float()).to(
        x.dtype
    ),
    lambda x, out, post, mix: mix @ x + post[..., None] * out[..., None, :],
    shaped(
        x=(1, "rows", 4, "cols"),
        out=(1, "rows", "cols"),
        post=(1, "rows", 4),
        mix=(1, "rows", 4, 4),
    ),
)
