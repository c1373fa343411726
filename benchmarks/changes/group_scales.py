"""torchao's cast to fp8, with a scale for each column of each group of rows."""

import torch
from stand_ins import load

import kernelgauge as kg

jagged = load("torchao.prototype.moe_training.kernels.jagged_float8_scales")
FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max


def reference(x, ends):
    groups = x.float().unflatten(0, (len(ends), -1))
    scales = LARGEST / groups.abs().amax(1, keepdim=True).clamp(min=1e-12)
    return (groups * scales).clamp(-LARGEST, LARGEST).flatten(0, 1).to(FP8), scales.flatten()


@kg.op(
    kernel=lambda x, ends: jagged.triton_fp8_per_group_colwise_scales(x, ends, FP8),
    reference=reference,
    params={"groups": kg.size(1, 2), "rows": [1024], "cols": kg.size(64, 128, multiple_of=64)},
    dtypes=["bfloat16"],
    workloads=[{"groups": 32, "rows": 1024, "cols": 2048}],
    headroom=1,
    gpus=["mi300x"],
)
def group_scales(make, groups, rows, cols):
    ends = [rows * (group + 1) for group in range(groups)]
    return {
        "x": make.tensor(groups * rows, cols, contiguous=True),
        "ends": torch.tensor(ends, dtype=torch.int32),
    }
