"""Model Optimizer's rounding to NVFP4 and back: e2m1 values, with an fp8 scale for each 16."""

import torch
from stand_ins import load

import kernelgauge as kg

fp4 = load("modelopt.torch.quantization.triton.fp4_kernel")
BLOCK = 16


def reference(x, global_amax):
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    unit = global_amax / (6 * 448)
    scales = (blocks.abs().amax(-1, keepdim=True) / (6 * unit)).clamp(max=448)
    scales = scales.to(torch.float8_e4m3fn).float() * unit
    scales = torch.where(scales < 1e-5, 1, scales)
    values = (blocks / scales).clamp(-6, 6)
    steps = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1, 2))
    return ((values / steps).round() * steps * scales).flatten(-2).to(x.dtype)


@kg.op(
    kernel=fp4.fp4_fake_quant_block,
    reference=reference,
    params={"rows": kg.size(1, 16), "cols": kg.size(BLOCK, 8 * BLOCK, multiple_of=BLOCK)},
    dtypes=["bfloat16"],
    workloads=[{"rows": 4096, "cols": 4096}],
    headroom=1,
    gpus=["h100"],
)
def fp4_fake_quant(make, rows, cols):
    return {
        "x": make.tensor(rows, cols, low=-8, high=8, contiguous=True),
        "global_amax": torch.tensor(8.0),
    }
