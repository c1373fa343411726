"""Ops of conch-triton-kernels 1.3. They are for inference, and have no gradients."""

import torch.nn.functional as F
from conch.ops.activation.gelu_tanh_and_mul import gelu_tanh_and_mul
from conch.ops.activation.silu_and_mul import silu_and_mul
from conch.ops.normalization.gemma_rms_norm import gemma_rms_norm
from conch.ops.normalization.rms_norm import rms_norm
from declaring import declare, rms, tensors

import kernelgauge as kg

EVEN = {"rows": kg.size(1, 24), "cols": kg.size(2, 300, multiple_of=2)}


def gated(activation):
    return lambda x: activation(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


declare("conch_silu_and_mul", silu_and_mul, gated(F.silu), tensors("x", grad=False), EVEN)
declare(
    "conch_gelu_and_mul",
    gelu_tanh_and_mul,
    gated(lambda x: F.gelu(x, approximate="tanh")),
    tensors("x", grad=False),
    EVEN,
)
declare(
    "conch_rms_norm",
    lambda x, weight: rms_norm(x, weight, 1e-6),
    lambda x, weight: rms(x) * weight,
    tensors("x", "weight", grad=False),
)
declare(
    "conch_gemma_rms_norm",
    lambda x, weight: gemma_rms_norm(x.clone(), weight, 1e-6),
    lambda x, weight: rms(x) * (1 + weight),
    tensors("x", "weight", grad=False),
)
