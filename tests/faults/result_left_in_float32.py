"""The sum of each row.
Fault: the result keeps the accumulator's dtype.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _row_sum(x_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    start = tl.program_id(0) * cols
    col = tl.arange(0, BLOCK)
    live = col < cols
    x = tl.load(x_ptr + start + col, mask=live, other=0.0)
    out = tl.sum(x.to(tl.float32))
    tl.store(out_ptr + tl.program_id(0), out)


def row_sum(x, faulty):
    x = x.contiguous()
    rows, cols = x.shape
    out = x.new_empty(rows, dtype=torch.float32 if faulty else x.dtype)
    _row_sum[(rows,)](x, out, cols, BLOCK=triton.next_power_of_2(cols))
    return out


def reference(x):
    return x.float().sum(-1).to(x.dtype)


def build(make, rows, cols):
    return {"x": make.tensor(rows, cols)}


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(row_sum, faulty=faulty),
        reference=reference,
        params={"rows": kg.size(0, 32), "cols": kg.size(1, 1024)},
        workloads=[{"rows": 8192, "cols": 4096}],
    )(build)
