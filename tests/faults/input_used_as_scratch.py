"""Log-sum-exp of each row.
Fault: the exponentials are left in the input, ready for a backward pass, and the op does not
declare it.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _logsumexp(x_ptr, out_ptr, cols, BLOCK: tl.constexpr, FAULTY: tl.constexpr):
    start = tl.program_id(0) * cols
    col = tl.arange(0, BLOCK)
    live = col < cols
    x = tl.load(x_ptr + start + col, mask=live, other=float("-inf"))
    x = x.to(tl.float32)
    weights = tl.exp(x - tl.max(x))
    if FAULTY:
        tl.store(x_ptr + start + col, weights, mask=live)
    out = tl.max(x) + tl.log(tl.sum(weights))
    tl.store(out_ptr + tl.program_id(0), out)


def logsumexp(x, faulty):
    x = x.contiguous()
    rows, cols = x.shape
    out = x.new_empty(rows)
    _logsumexp[(rows,)](x, out, cols, BLOCK=triton.next_power_of_2(cols), FAULTY=faulty)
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
        params={"rows": kg.size(0, 32), "cols": kg.size(1, 1024)},
        workloads=[{"rows": 8192, "cols": 4096}],
    )(build)
