"""A softmax with a fault that `randn` never shows. Run: kernelgauge check examples/quickstart.py"""

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def softmax_kernel(x_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    at = tl.program_id(0) * cols + col
    x = tl.load(x_ptr + at, mask=col < cols, other=0.0).to(tl.float32)  # should be -inf
    weights = tl.where(col < cols, tl.exp(x - tl.max(x)), 0.0)
    tl.store(out_ptr + at, weights / tl.sum(weights), mask=col < cols)


def triton_softmax(x):
    rows, cols = x.shape
    out = x.new_empty(rows, cols)
    softmax_kernel[(rows,)](x.contiguous(), out, cols, BLOCK=triton.next_power_of_2(cols))
    return out


@kg.op(
    kernel=triton_softmax,
    reference=lambda x: torch.softmax(x, dim=-1),
    params={"rows": kg.size(0, 32), "cols": kg.size(1, 2048)},
    workloads=[{"rows": 8192, "cols": 4096}],
)
def softmax(make, rows, cols):
    return {"x": make.tensor(rows, cols)}
