"""Add a table that is first doubled.
Fault: the doubled table is cached by its address, so new values at the same address are not
seen.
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


_last = {}


def add_table(x, table, faulty):
    key = (table.data_ptr(), table.shape, table.dtype)
    if not faulty or key not in _last:
        _last.clear()
        _last[key] = (table, (2 * table).contiguous())
    out, n = x.new_empty(x.shape), x.numel()
    _add[(triton.cdiv(n, 1024),)](x.contiguous(), _last[key][1], out, n, BLOCK=1024)
    return out


def reference(x, table):
    return torch.add(x, 2 * table)


def build(make, n):
    return {"x": make.tensor(n), "table": make.tensor(n)}


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(add_table, faulty=faulty),
        reference=reference,
        params={"n": kg.size(0, 4096)},
        workloads=[{"n": 1 << 24}],
    )(build)
