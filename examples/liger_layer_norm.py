"""Liger's LayerNorm, unmodified: `kernelgauge check examples/liger_layer_norm.py`."""

import torch
from liger_kernel.ops.layer_norm import LigerLayerNormFunction

import kernelgauge as kg


def liger(x, weight, bias, eps):
    return LigerLayerNormFunction.apply(x, weight, bias, eps)


def reference(x, weight, bias, eps):
    wide = torch.nn.functional.layer_norm(
        x.float(), x.shape[-1:], weight.float(), bias.float(), eps
    )
    return wide.to(x.dtype)


@kg.op(
    kernel=liger,
    reference=reference,
    params={"rows": kg.size(1, 300), "cols": kg.size(1, 2048), "eps": [1e-5, 1e-6]},
    workloads=[{"rows": 16384, "cols": 4096}],
)
def liger_layer_norm(make, rows, cols, eps):
    return {
        "x": make.tensor(rows, cols, grad=True),
        "weight": make.tensor(cols, grad=True),
        "bias": make.tensor(cols, grad=True),
        "eps": eps,
    }
