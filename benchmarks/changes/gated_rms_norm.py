"""vLLM's RMS norm with a SiLU gate."""

import torch
import torch.nn.functional as F
from stand_ins import load

import kernelgauge as kg

norms = load("vllm.model_executor.layers.fla.ops.layernorm_guard")
EPS = 1e-6


def kernel(x, weight, z):
    return norms.layer_norm_fwd(x, weight, None, EPS, z=z, is_rms_norm=True)[0]


def reference(x, weight, z):
    normed = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + EPS)
    return (normed * weight.float() * F.silu(z.float())).to(x.dtype)


@kg.op(
    kernel=kernel,
    reference=reference,
    params={"rows": kg.size(1, 16), "cols": [128]},
    dtypes=["float16"],
    workloads=[{"rows": 65536, "cols": 128}],
    headroom=1,
    gpus=["b200"],
)
def gated_rms_norm(make, rows, cols):
    return {
        "x": make.tensor(rows, cols, contiguous=True),
        "weight": make.tensor(cols, low=-4, high=4, contiguous=True),
        "z": make.tensor(rows, cols, low=-8, high=8, contiguous=True),
    }
