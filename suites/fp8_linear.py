from typing import Any

import torch.nn.functional as F
from torch import Tensor

import kernelgauge as kg
from kernelgauge import kernels, reference
from kernelgauge.suites._baselines import baselines
from kernelgauge.suites._promises import IN_A_MODEL


def torch_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, weight_scale: Tensor | None
) -> Tensor:
    """The product in the inputs' dtype, which fp8 is meant to beat."""
    return F.linear(x, weight, bias)


@kg.op(
    kernel=kernels.fp8_linear,
    reference=reference.fp8_linear,
    params={
        "rows": kg.size(0, 150),
        "outs": kg.size(0, 150),
        "ins": kg.size(0, 150),
        "bias": [False, True],
        "quantized": [False, True],
    },
    cases=[
        # More than one band of row tiles.
        {"rows": 1200, "outs": 140, "ins": 16, "dtype": "bfloat16"},
        # Three blocks in every sum.
        {"rows": 260, "outs": 270, "ins": 300, "bias": True, "dtype": "bfloat16"},
    ],
    workloads=[
        # DeepSeek-V3's dense MLP and its attention's output
        {"rows": 8192, "outs": 18432, "ins": 7168, "dtype": "bfloat16"},
        {"rows": 16384, "outs": 7168, "ins": 16384, "dtype": "bfloat16"},
    ],
    dry_runs=[
        {"rows": 2**24 + 200, "outs": 144, "ins": 144, "dtype": "bfloat16"},
        {"rows": 130, "outs": 2**16, "ins": 2**15 + 128, "dtype": "bfloat16"},
    ],
    gpus=["h100", "b200"],
    guarantees=[*IN_A_MODEL, "finite_results"],
    # These do not quantise, so their values differ from the reference's.
    baselines={
        name: kg.baseline(function, compare=False)
        for name, function in baselines(torch_linear).items()
    },
)
def fp8_linear(
    make: kg.Make, rows: int, outs: int, ins: int, bias: bool, quantized: bool
) -> dict[str, Any]:
    x, weight = make.tensor(rows, ins, grad=True), make.tensor(outs, ins, grad=not quantized)
    weight, scale = reference.fp8_quantize(weight, block_rows=128) if quantized else (weight, None)
    return {
        "x": x,
        "weight": weight,
        "bias": make.tensor(outs, grad=True) if bias else None,
        "weight_scale": scale,
    }
