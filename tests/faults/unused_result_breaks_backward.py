"""A sum, returned both as it is and doubled.
Fault: gradients are not materialised, and backward gives up if the second result has none.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _add(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x_ptr + at, mask=at < n) + tl.load(y_ptr + at, mask=at < n)
    tl.store(out_ptr + at, total, mask=at < n)


class SumTwice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y, faulty):
        out, n = x.new_empty(x.shape), x.numel()
        _add[(triton.cdiv(n, 1024),)](x.contiguous(), y.contiguous(), out, n, BLOCK=1024)
        ctx.set_materialize_grads(not faulty)
        return out, out * 2

    @staticmethod
    def backward(ctx, once, twice):
        if once is None or twice is None:
            return None, None, None
        return once + 2 * twice, once + 2 * twice, None


def sum_twice(x, y, faulty):
    return SumTwice.apply(x, y, faulty)


def reference(x, y):
    total = x + y
    return total, total * 2


def build(make, n):
    return {"x": make.tensor(n, grad=True), "y": make.tensor(n, grad=True)}


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(sum_twice, faulty=faulty),
        reference=reference,
        params={"n": kg.size(0, 4096)},
        workloads=[{"n": 1 << 24}],
    )(build)
