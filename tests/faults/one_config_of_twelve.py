"""Add two vectors, autotuned.
Fault: the grid is worked out for blocks of at least 128, and one config has smaller ones.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg

CONFIGS = [
    triton.Config({"BLOCK": block}, num_warps=warps)
    for block in (1024, 512, 256, 64, 128, 2048)
    for warps in ((4,) if block == 64 else (2, 4, 8) if block == 128 else (4, 8))
]


@triton.autotune(CONFIGS, key=["n"])
@triton.jit
def _add(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x_ptr + at, mask=at < n) + tl.load(y_ptr + at, mask=at < n)
    tl.store(out_ptr + at, total, mask=at < n)


def add(x, y, faulty):
    out, n = x.new_zeros(x.shape), x.numel()

    def grid(meta):
        return (triton.cdiv(n, max(meta["BLOCK"], 128) if faulty else meta["BLOCK"]),)

    _add[grid](x.contiguous(), y.contiguous(), out, n)
    return out


def reference(x, y):
    return torch.add(x, y)


def build(make, n):
    return {"x": make.tensor(n), "y": make.tensor(n)}


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(add, faulty=faulty),
        reference=reference,
        params={"n": kg.size(0, 4096)},
        workloads=[{"n": 1 << 24}],
    )(build)
