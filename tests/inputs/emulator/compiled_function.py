"""On a GPU, `torch.compile` makes Triton of this. It must pass as `emulated`, not as C++."""

import torch
import torch.nn.functional as F

import kernelgauge as kg


def gated_norm(x, weight):
    wide = x.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
    return (F.silu(wide) * scale * weight.float()).to(x.dtype)


@kg.op(
    kernel=torch.compile(gated_norm, dynamic=True),
    reference=gated_norm,
    params={"rows": kg.size(2, 32), "cols": kg.size(2, 256)},
    dtypes=["bfloat16"],
)
def compiled(make, rows, cols):
    x = make.tensor(rows, cols, contiguous=True)
    return {"x": x, "weight": make.tensor(cols, contiguous=True)}
