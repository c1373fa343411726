"""Ops of conch-triton-kernels. They are for inference, and have no gradients."""

import torch.nn.functional as F
from conch.ops.activation.silu_and_mul import silu_and_mul
from conch.ops.normalization.rms_norm import rms_norm
from declaring import EVEN, declare, gated, rms, tensors

declare("conch_silu_and_mul", silu_and_mul, gated(F.silu), tensors("x", grad=False), EVEN)
declare(
    "conch_rms_norm",
    lambda x, weight: rms_norm(x, weight, 1e-6),
    lambda x, weight: rms(x) * weight,
    tensors("x", "weight", grad=False),
)
