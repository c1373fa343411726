"""Multiply by three.
Fault: the input is flattened from the start of its storage, not from its own first element.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _triple(x_ptr, out_ptr, cols, row_stride, col_stride, BLOCK: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * row_stride + col * col_stride, mask=col < cols)
    tl.store(out_ptr + row * cols + col, 3.0 * x.to(tl.float32), mask=col < cols)


def triple(x, faulty):
    rows, cols = x.shape
    x = x.contiguous()
    x = x.as_strided((rows * cols,), (1,), 0 if faulty else x.storage_offset())
    out = x.new_empty(rows, cols)
    _triple[(rows,)](x, out, cols, cols, 1, BLOCK=triton.next_power_of_2(cols))
    return out


def reference(x):
    return torch.mul(x, 3)


def build(make, rows, cols):
    return {"x": make.tensor(rows, cols)}


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(triple, faulty=faulty),
        reference=reference,
        params={"rows": kg.size(0, 32), "cols": kg.size(1, 1024)},
        workloads=[{"rows": 8192, "cols": 4096}],
    )(build)
