"""The index of each row's maximum.
Fault: of equal maxima it takes the last, where torch takes the first.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _argmax(x_ptr, out_ptr, cols, BLOCK: tl.constexpr, FAULTY: tl.constexpr):
    start = tl.program_id(0) * cols
    col = tl.arange(0, BLOCK)
    live = col < cols
    x = tl.load(x_ptr + start + col, mask=live, other=float("-inf"))
    is_top = live & (x == tl.max(x))
    out = tl.max(tl.where(is_top, col, 0)) if FAULTY else tl.min(tl.where(is_top, col, cols))
    tl.store(out_ptr + tl.program_id(0), out)


def argmax(x, faulty):
    x = x.contiguous()
    rows, cols = x.shape
    out = x.new_empty(rows, dtype=torch.int64)
    _argmax[(rows,)](x, out, cols, BLOCK=triton.next_power_of_2(cols), FAULTY=faulty)
    return out


def reference(x):
    return x.argmax(-1)


def build(make, rows, cols):
    return {"x": make.tensor(rows, cols)}


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(argmax, faulty=faulty),
        reference=reference,
        params={"rows": kg.size(0, 32), "cols": kg.size(1, 1024)},
        workloads=[{"rows": 8192, "cols": 4096}],
        dtypes=[torch.float32],
    )(build)
