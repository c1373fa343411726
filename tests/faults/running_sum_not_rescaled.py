"""Log-sum-exp of each row, a block at a time.
Fault: when a later block raises the maximum, the sum so far is not scaled down.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _logsumexp(x_ptr, out_ptr, cols, BLOCK: tl.constexpr, FAULTY: tl.constexpr):
    row = tl.program_id(0)
    top, total = float("-inf"), 0.0
    for first in range(0, cols, BLOCK):
        col = first + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * cols + col, mask=col < cols, other=float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x))
        if not FAULTY:
            total *= tl.exp(top - new_top)
        total += tl.sum(tl.exp(x - new_top))
        top = new_top
    tl.store(out_ptr + row, top + tl.log(total))


def logsumexp(x, faulty):
    rows, cols = x.shape
    out = x.new_empty(rows)
    _logsumexp[(rows,)](x.contiguous(), out, cols, BLOCK=2048, FAULTY=faulty)
    return out


def reference(x):
    return torch.logsumexp(x.float(), -1).to(x.dtype)


def build(make, rows, cols):
    return {"x": make.tensor(rows, cols)}


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(logsumexp, faulty=faulty),
        reference=reference,
        params={"rows": kg.size(0, 8), "cols": kg.size(1, 6000)},
        workloads=[{"rows": 8192, "cols": 4096}],
    )(build)
