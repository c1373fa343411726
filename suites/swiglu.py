from typing import Any

import torch.nn.functional as F
from torch import Tensor

import kernelgauge as kg
from kernelgauge import kernels, reference
from kernelgauge.suites._baselines import baselines
from kernelgauge.suites._promises import IN_A_MODEL


def torch_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def liger_swiglu(liger: Any, gate: Tensor, up: Tensor) -> Tensor:
    return liger.liger_swiglu(gate, up)


@kg.op(
    kernel=kernels.swiglu,
    reference=reference.swiglu,
    params={"rows": kg.size(0, 70), "cols": kg.size(0, 1100), "packed": [False, True]},
    cases=[{"rows": 2, "cols": 70001, "packed": True}],
    workloads=[
        {"rows": 16384, "cols": 14336, "dtype": "bfloat16"},  # Llama 3 8B
        {"rows": 262144, "cols": 768, "dtype": "bfloat16"},  # the experts of Qwen3 30B-A3B
    ],
    dry_runs=[
        {"rows": 2**18 + 1, "cols": 2**13},
        {"rows": 1, "cols": 2**31 + 64},
        {"rows": 2**31 + 64},
    ],
    guarantees=IN_A_MODEL,
    baselines=baselines(torch_swiglu, liger_swiglu),
)
def swiglu(make: kg.Make, rows: int, cols: int, packed: bool) -> dict[str, Any]:
    if packed:
        gate, up = make.tensor(rows, 2 * cols, grad=True).tensor_split(2, -1)
    else:
        gate, up = make.tensor(rows, cols, grad=True), make.tensor(rows, cols, grad=True)
    return {"gate": gate, "up": up}
