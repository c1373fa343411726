from typing import Any

import torch
from torch import Tensor

import kernelgauge as kg
from kernelgauge import kernels, reference
from kernelgauge.suites._baselines import baselines
from kernelgauge.suites._promises import IN_A_MODEL


def liger_softmax(liger: Any, x: Tensor, dim: int) -> Tensor:
    return liger.liger_softmax(x.movedim(dim, -1)).movedim(-1, dim)


@kg.op(
    kernel=kernels.softmax,
    reference=reference.softmax,
    params={
        "rows": kg.size(0, 70),
        "cols": kg.size(0, 1100),
        "dim": [-1, 0],
        "minus_inf": ["nowhere", "scattered", "leading"],
    },
    cases=[
        # Rows too wide for registers: in backward only, then in both passes, with chunks of -inf.
        {"rows": 3, "cols": 16385, "dim": -1, "minus_inf": "scattered"},
        {"rows": 2, "cols": 32769, "dim": -1, "minus_inf": "leading"},
        {"rows": 8, "cols": 32769, "dim": -1, "minus_inf": "nowhere", "dtype": "float32"},
        {"rows": 2, "cols": 151936, "dim": -1, "minus_inf": "nowhere"},
    ],
    workloads=[
        {"rows": 65536, "cols": 2048, "dtype": "bfloat16"},  # the scores of 32 heads, 2k tokens
        {"rows": 2048, "cols": 128256, "dtype": "bfloat16"},  # Llama 3's vocabulary
    ],
    dry_runs=[{"rows": 2**15 + 1, "cols": 2**16}, {"rows": 2**31 + 64}],
    guarantees=[*IN_A_MODEL, "nonfinite_inputs"],
    baselines=baselines(reference.softmax, liger_softmax),
)
def softmax(make: kg.Make, rows: int, cols: int, dim: int, minus_inf: str) -> dict[str, Any]:
    x = make.tensor(rows, cols)
    if minus_inf == "scattered":
        x = x.masked_fill(make.integers(rows, cols, low=0, high=2).bool(), -torch.inf)
    elif minus_inf == "leading":
        x = x.masked_fill(torch.arange(cols, device=make.device) < cols * 2 // 3, -torch.inf)
    return {"x": x.requires_grad_(), "dim": dim}
