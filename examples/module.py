"""An `nn.Module`: the builder returns one, and every parameter's gradient is checked."""

import torch
from torch import nn

import kernelgauge as kg
from kernelgauge import kernels


class GatedBlock(nn.Module):
    def __init__(self, hidden, inner):
        super().__init__()
        self.norm = nn.RMSNorm(hidden, eps=1e-6)
        self.gate = nn.Linear(hidden, inner, bias=False)
        self.up = nn.Linear(hidden, inner, bias=False)

    def forward(self, x):
        x = self.norm(x)
        return nn.functional.silu(self.gate(x)) * self.up(x)

    def fused(self, x):
        x = kernels.rms_norm(x, self.norm.weight, self.norm.eps)
        return kernels.swiglu(self.gate(x), self.up(x))


@kg.op(
    kernel=lambda block, x: block.fused(x),
    reference=lambda block, x: block(x),
    params={"tokens": kg.size(0, 32), "hidden": kg.size(1, 96), "inner": kg.size(1, 96)},
    workloads=[{"tokens": 8192, "hidden": 1024, "inner": 2816, "dtype": torch.bfloat16}],
)
def gated_block(make, tokens, hidden, inner):
    block = GatedBlock(hidden, inner).to(make.device, make.dtype)  # initialised from the seed
    block.norm.weight = nn.Parameter(make.tensor(hidden, low=-2, high=2))
    return {"block": block, "x": make.tensor(tokens, hidden, grad=True)}
