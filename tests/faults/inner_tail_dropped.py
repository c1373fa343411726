"""Matrix product.
Fault: beyond the first tile, the loop over the inner dimension stops at the last whole one.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _matmul(a_ptr, b_ptr, out_ptr, m, n, k, TILE: tl.constexpr, FAULTY: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    col = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, tl.maximum(k // TILE * TILE, TILE) if FAULTY else k, TILE):
        inner = first + tl.arange(0, TILE)
        a_live, b_live = (row < m) & (inner[None, :] < k), (inner[:, None] < k) & (col < n)
        a = tl.load(a_ptr + row * k + inner[None, :], mask=a_live, other=0.0)
        b = tl.load(b_ptr + inner[:, None] * n + col, mask=b_live, other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(out_ptr + row * n + col, total, mask=(row < m) & (col < n))


def matmul(a, b, faulty):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    grid = (triton.cdiv(m, 32), triton.cdiv(n, 32))
    _matmul[grid](a.contiguous(), b.contiguous(), out, m, n, k, TILE=32, FAULTY=faulty)
    return out


def reference(a, b):
    return torch.matmul(a, b)


def build(make, m, n, k):
    return {"a": make.tensor(m, k), "b": make.tensor(k, n)}


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(matmul, faulty=faulty),
        reference=reference,
        params={"m": kg.size(0, 80), "n": kg.size(1, 80), "k": kg.size(1, 256)},
        workloads=[{"m": 4096, "n": 4096, "k": 4096}],
    )(build)
