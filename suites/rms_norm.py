from typing import Any

import torch.nn.functional as F
from torch import Tensor

import kernelgauge as kg
from kernelgauge import kernels, reference
from kernelgauge.suites._baselines import baselines
from kernelgauge.suites._promises import IN_A_MODEL


def torch_rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Any:
    total = x if residual is None else x + residual
    y = F.rms_norm(total, total.shape[-1:], weight, eps)
    return y if residual is None else (y, total)


def liger_rms_norm(
    liger: Any, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None
) -> Any:
    if residual is None:
        return liger.liger_rms_norm(x, weight, eps, in_place=False)
    return liger.liger_fused_add_rms_norm(x, residual, weight, eps, in_place=False)


@kg.op(
    kernel=kernels.rms_norm,
    reference=reference.rms_norm,
    params={
        "rows": kg.size(0, 70),
        "cols": kg.size(0, 1100),
        "residual": [False, True],
        "weight": [True, False],
        "eps": [1e-6, 1e-5],
    },
    cases=[
        # More row tiles than programs, then rows too wide for registers in backward or both passes.
        {"rows": 270, "cols": 2049, "residual": False, "weight": True, "eps": 1e-6},
        {"rows": 3, "cols": 8200, "residual": True, "weight": True, "eps": 1e-6},
        {"rows": 2, "cols": 16385, "residual": True, "weight": False, "eps": 1e-5},
        {"rows": 2, "cols": 131072, "residual": False, "weight": True, "eps": 1e-6},
    ],
    workloads=[
        {"rows": 16384, "cols": 4096, "dtype": "bfloat16"},  # Llama 3 8B
        {"rows": 16384, "cols": 8192, "residual": True, "dtype": "bfloat16"},  # Llama 3 70B
    ],
    dry_runs=[{"rows": 2**18 + 1, "cols": 16385, "residual": True}, {"rows": 2**31 + 64}],
    guarantees=IN_A_MODEL,
    baselines=baselines(torch_rms_norm, liger_rms_norm),
)
def rms_norm(
    make: kg.Make, rows: int, cols: int, residual: bool, weight: bool, eps: float
) -> dict[str, Any]:
    return {
        "x": make.tensor(rows, cols, grad=True),
        "weight": make.tensor(cols, grad=True) if weight else None,
        "eps": eps,
        "residual": make.tensor(rows, cols, grad=True) if residual else None,
    }
