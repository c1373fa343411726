"""Halve each element.
Fault: rows lie on the grid's second axis, which ends at 65,535.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _halve(x_ptr, out_ptr, cols, BLOCK: tl.constexpr, ROW_AXIS: tl.constexpr):
    start = tl.program_id(ROW_AXIS).to(tl.int64) * cols
    col = tl.program_id(1 - ROW_AXIS) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + start + col, tl.load(x_ptr + start + col, mask=col < cols) / 2, col < cols)


def halve(x, faulty):
    rows, cols = x.shape
    out, tiles = x.new_empty(rows, cols), triton.cdiv(cols, 256)
    grid = (tiles, rows) if faulty else (rows, tiles)
    _halve[grid](x.contiguous(), out, cols, BLOCK=256, ROW_AXIS=int(faulty))
    return out


def reference(x):
    return torch.div(x, 2)


def build(make, rows, cols):
    return {"x": make.tensor(rows, cols)}


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(halve, faulty=faulty),
        reference=reference,
        params={"rows": kg.size(0, 32), "cols": kg.size(1, 1024)},
        workloads=[{"rows": 131072, "cols": 1024}],
    )(build)
