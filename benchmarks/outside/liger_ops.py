"""Ops of liger-kernel."""

import torch.nn.functional as F
from declaring import declare, rms, tensors
from liger_kernel.transformers import functional as liger

declare("liger_softmax", liger.liger_softmax, lambda x: x.softmax(-1), tensors("x"))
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
    "liger_rms_norm",
    lambda x, weight: liger.liger_rms_norm(x, weight, 1e-6, in_place=False),
    lambda x, weight: rms(x) * weight,
    tensors("x", "weight"),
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
