"""For each bag of a table, the element at a position that wraps round the bag's length.
Fault: an empty bag is meant to give its first slot, and the kernel takes the position modulo zero.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _pick(table_ptr, length_ptr, position_ptr, out_ptr, bags, slots, FAULTY: tl.constexpr):
    bag = tl.program_id(0) * 64 + tl.arange(0, 64)
    inside = bag < bags
    length = tl.load(length_ptr + bag, mask=inside, other=0)
    slot = tl.load(position_ptr + bag, mask=inside, other=0) % length
    if not FAULTY:
        slot = tl.where(length > 0, slot, 0)
    tl.store(out_ptr + bag, tl.load(table_ptr + bag * slots + slot, mask=inside), mask=inside)


def pick(table, length, position, faulty):
    bags, slots = table.shape
    out = table.new_empty(bags)
    inputs = (table.contiguous(), length.contiguous(), position.contiguous())
    _pick[(triton.cdiv(bags, 64),)](*inputs, out, bags, slots, FAULTY=faulty)
    return out


def reference(table, length, position):
    return table[torch.arange(len(table), device=table.device), position % length.clamp(min=1)]


def build(make, bags, slots):
    return {
        "table": make.tensor(bags, slots),
        "length": make.integers(bags, low=0, high=slots + 1),
        "position": make.integers(bags, low=0, high=1000),
    }


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(pick, faulty=faulty),
        reference=reference,
        params={"bags": kg.size(1, 200), "slots": kg.size(1, 16)},
        workloads=[{"bags": 65536, "slots": 64}],
    )(build)
