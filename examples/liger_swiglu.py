"""Liger's SwiGLU, unmodified: `kernelgauge check examples/liger_swiglu.py`."""

import torch
import torch.distributed.tensor  # Liger uses it without importing it
from liger_kernel.ops.swiglu import LigerSiLUMulFunction

import kernelgauge as kg


def liger(gate, up):
    return LigerSiLUMulFunction.apply(gate, up)


def reference(gate, up):
    return torch.nn.functional.silu(gate) * up


@kg.op(
    kernel=liger,
    reference=reference,
    params={"rows": kg.size(1, 64), "cols": kg.size(1, 4096)},
    clobbers=["gate", "up"],  # the backward pass writes their gradients over them
    workloads=[{"rows": 16384, "cols": 14336}],
)
def liger_swiglu(make, rows, cols):
    return {"gate": make.tensor(rows, cols, grad=True), "up": make.tensor(rows, cols, grad=True)}
