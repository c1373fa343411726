"""Further ops of all three libraries."""

import torch
import torch.nn.functional as F
from conch.ops.activation.gelu_tanh_and_mul import gelu_tanh_and_mul
from conch.ops.normalization.gemma_rms_norm import gemma_rms_norm
from declaring import EVEN, HEAD, SEQUENCE, declare, delta_rule, gated, heads, rms, tensors
from fla.modules import activations
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.modules.norm.layernorm import layer_norm
from fla.ops.attn import parallel_attn
from fla.ops.delta_rule import chunk_delta_rule
from fla.ops.retention import chunk_retention
from liger_kernel.transformers import functional as liger


def causal_attention(q, k, v):
    return F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True
    ).transpose(1, 2)


def retention(q, k, v):
    """The first head decays by 1 - 2 ** -5 a token."""
    at = torch.arange(q.shape[1])
    decay = ((1 - 2**-5) ** (at[:, None] - at).clamp(min=0)).tril()
    return torch.einsum(
        "bhts,bshd->bthd", torch.einsum("bthd,bshd->bhts", q, k) * HEAD**-0.5 * decay, v
    )


def with_beta(make, length):
    return heads(make, length) | {"beta": make.tensor(1, length, 1, low=0, high=1, grad=True)}


def with_alpha(make, rows, cols):
    return tensors("x", "weight", "bias")(make, rows, cols) | {
        "alpha": make.tensor(1, grad=True, contiguous=True)
    }


declare(
    "conch_gelu_and_mul",
    gelu_tanh_and_mul,
    gated(lambda x: F.gelu(x, approximate="tanh")),
    tensors("x", grad=False),
    EVEN,
)
declare(
    "conch_gemma_rms_norm",
    lambda x, weight: gemma_rms_norm(x.clone(), weight, 1e-6),
    lambda x, weight: rms(x) * (1 + weight),
    tensors("x", "weight", grad=False),
)
declare("fla_swiglu", activations.swiglu, lambda a, b: F.silu(a) * b, tensors("a", "b"))
declare(
    "fla_layer_norm",
    lambda x, weight, bias: layer_norm(x, weight, bias, eps=1e-5),
    lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
    tensors("x", "weight", "bias"),
)
declare(
    "fla_gated_rms_norm",
    lambda x, gate, weight: rms_norm_gated(x, gate, weight, None, eps=1e-6),
    lambda x, gate, weight: rms(x) * weight * F.silu(gate),
    tensors("x", "gate", "weight"),
)
declare("fla_attention", parallel_attn, causal_attention, heads, **SEQUENCE)
declare("fla_retention", lambda q, k, v: chunk_retention(q, k, v)[0], retention, heads, **SEQUENCE)
declare(
    "fla_delta_rule",
    lambda *given: chunk_delta_rule(*given, use_qk_l2norm_in_kernel=True)[0],
    delta_rule,
    with_beta,
    **SEQUENCE,
)
declare(
    "liger_dyt",
    lambda x, weight, bias, alpha: liger.liger_dyt(x, alpha, weight, bias),
    lambda x, weight, bias, alpha: weight * torch.tanh(alpha * x) + bias,
    with_alpha,
)
declare("liger_relu_squared", liger.liger_relu_squared, lambda x: x.relu().square(), tensors("x"))
declare(
    "liger_add_rms_norm",
    lambda x, residual, weight: liger.liger_fused_add_rms_norm(
        x, residual, weight, 1e-6, in_place=False
    ),
    lambda x, residual, weight: (rms(x + residual) * weight, x + residual),
    tensors("x", "residual", "weight"),
)
