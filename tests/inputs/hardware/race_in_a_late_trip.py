"""A butterfly sum: in each trip, every lane adds a partner's total, which it reads from memory.
Fault: no barrier follows the store, so the next trip may read a total before it is written. Only
in the last two trips is the partner in another warp.
"""

from functools import partial

import triton
import triton.language as tl

import kernelgauge as kg

WIDTH = 128


@triton.jit
def _butterfly(x_ptr, out_ptr, trips, WIDTH: tl.constexpr, FAULTY: tl.constexpr):
    lane = tl.arange(0, WIDTH)
    start = tl.program_id(0) * WIDTH
    total = tl.load(x_ptr + start + lane)
    tl.store(out_ptr + start + lane, total)
    tl.debug_barrier()
    for trip in range(trips):
        total += tl.load(out_ptr + start + (lane ^ (1 << trip)))
        tl.debug_barrier()
        tl.store(out_ptr + start + lane, total)
        if not FAULTY:
            tl.debug_barrier()


def row_sums(x, faulty):
    out = x.new_empty(x.shape)
    _butterfly[(len(x),)](x.contiguous(), out, WIDTH.bit_length() - 1, WIDTH, faulty, num_warps=4)
    return out


def build(make, rows):
    return {"x": make.tensor(rows, WIDTH)}


SPEC = dict(
    reference=lambda x: x.sum(1, keepdim=True).expand_as(x),
    params={"rows": kg.size(1, 8)},
    dtypes=["float32"],
)

broken = kg.op(name="broken", kernel=partial(row_sums, faulty=True), **SPEC)(build)
fixed = kg.op(name="fixed", kernel=partial(row_sums, faulty=False), **SPEC)(build)
