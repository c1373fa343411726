"""Liger's RMSNorm, unmodified: `kernelgauge check examples/liger_rms_norm.py`."""

import torch
from liger_kernel.ops.rms_norm import LigerRMSNormFunction

import kernelgauge as kg


def liger(x, weight, eps, style):
    offset = 1.0 if style == "gemma" else 0.0
    return LigerRMSNormFunction.apply(x, weight, eps, offset, style)


def reference(x, weight, eps, style):
    """Llama rounds before it applies the weight; Gemma adds 1 to the weight and rounds last."""
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if style == "gemma":
        return (normed * (1 + weight.float())).to(x.dtype)
    return weight * normed.to(x.dtype)


@kg.op(
    kernel=liger,
    reference=reference,
    params={
        "rows": kg.size(1, 300),
        "cols": kg.size(1, 2048),
        "eps": [1e-6, 1e-5],
        "style": ["llama", "gemma"],
    },
    clobbers=[kg.UPSTREAM],  # the backward pass writes dx over it, to save memory
    workloads=[{"rows": 16384, "cols": 4096}],
)
def liger_rms_norm(make, rows, cols, eps, style):
    return {
        "x": make.tensor(rows, cols, grad=True),
        "weight": make.tensor(cols, grad=True),
        "eps": eps,
        "style": style,
    }
