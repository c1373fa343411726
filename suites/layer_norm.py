from typing import Any

import torch.nn.functional as F
from torch import Tensor

import kernelgauge as kg
from kernelgauge import kernels, reference
from kernelgauge.suites._baselines import baselines
from kernelgauge.suites._promises import IN_A_MODEL


def torch_layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None
) -> Any:
    total = x if residual is None else x + residual
    y = F.layer_norm(total, total.shape[-1:], weight, bias, eps)
    return y if residual is None else (y, total)


def liger_layer_norm(
    liger: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None
) -> Any:
    total = x if residual is None else x + residual
    y = liger.liger_layer_norm(total, weight, bias, eps)
    return y if residual is None else (y, total)


@kg.op(
    kernel=kernels.layer_norm,
    reference=reference.layer_norm,
    params={
        "rows": kg.size(0, 70),
        "cols": kg.size(0, 1100),
        "residual": [False, True],
        "affine": ["weight and bias", "weight", "bias", "neither"],
        "eps": [1e-5, 1e-12],
    },
    cases=[
        # More row tiles than programs, then rows too wide for registers in backward or both passes.
        {"rows": 270, "cols": 2049, "residual": False, "affine": "weight and bias", "eps": 1e-5},
        {"rows": 3, "cols": 8200, "residual": True, "affine": "weight and bias", "eps": 1e-5},
        {"rows": 2, "cols": 16385, "residual": True, "affine": "bias", "eps": 1e-12},
        {"rows": 1, "cols": 16384 + 1027, "affine": "neither", "dtype": "float32"},
        {"rows": 2, "cols": 131072, "residual": False, "affine": "weight and bias", "eps": 1e-5},
    ],
    workloads=[
        {"rows": 32768, "cols": 1024, "residual": True, "dtype": "float16"},  # BERT large
        {"rows": 16384, "cols": 6144, "dtype": "bfloat16"},  # GPT-NeoX 20B
    ],
    dry_runs=[{"rows": 2**18 + 1, "cols": 16385, "residual": True}, {"rows": 2**31 + 64}],
    guarantees=IN_A_MODEL,
    baselines=baselines(torch_layer_norm, liger_layer_norm),
)
def layer_norm(
    make: kg.Make, rows: int, cols: int, residual: bool, affine: str, eps: float
) -> dict[str, Any]:
    return {
        "x": make.tensor(rows, cols, grad=True),
        "weight": make.tensor(cols, grad=True) if "weight" in affine else None,
        "bias": make.tensor(cols, grad=True) if "bias" in affine else None,
        "eps": eps,
        "residual": make.tensor(rows, cols, grad=True) if residual else None,
    }
