"""ReLU with a hand-written backward.
Fault: the gradient passes where the input is exactly zero.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _gate(x_ptr, value_ptr, out_ptr, n, BLOCK: tl.constexpr, OPEN_AT_ZERO: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, value = tl.load(x_ptr + at, mask=at < n), tl.load(value_ptr + at, mask=at < n)
    tl.store(out_ptr + at, tl.where(x >= 0 if OPEN_AT_ZERO else x > 0, value, 0.0), mask=at < n)


def gate(x, value, open_at_zero):
    out, n = x.new_empty(x.shape), x.numel()
    _gate[(triton.cdiv(n, 1024),)](x.contiguous(), value.contiguous(), out, n, 1024, open_at_zero)
    return out


class Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, faulty):
        ctx.save_for_backward(x)
        ctx.faulty = faulty
        return gate(x, x, False)

    @staticmethod
    def backward(ctx, dy):
        return gate(*ctx.saved_tensors, dy, ctx.faulty), None


def relu(x, faulty):
    return Relu.apply(x, faulty)


def reference(x):
    return torch.relu(x)


def build(make, rows, cols):
    return {"x": make.tensor(rows, cols, grad=True)}


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(relu, faulty=faulty),
        reference=reference,
        params={"rows": kg.size(0, 32), "cols": kg.size(1, 1024)},
        workloads=[{"rows": 8192, "cols": 4096}],
    )(build)
