"""Doubles a vector, and keeps the result for as long as the call's number stays the same.
Fault: the number is a Python counter, which a graph bakes in, so a second replay is stale.
"""

import itertools
from functools import cache, partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg

CALLS = itertools.count(2)


@triton.jit(do_not_specialize=["call"])
def _double(x_ptr, kept_ptr, number_ptr, out_ptr, call, FAULTY: tl.constexpr):
    at = tl.arange(0, 32)
    doubled = tl.load(x_ptr + at) * 2
    if FAULTY:
        doubled = tl.where(tl.load(number_ptr + at) == call, tl.load(kept_ptr + at), doubled)
        tl.debug_barrier()
        tl.store(kept_ptr + at, doubled)
        tl.store(number_ptr + at, call)
    tl.store(out_ptr + at, doubled)


@cache
def state(device):
    return torch.zeros(32, device=device), torch.zeros(32, dtype=torch.int32, device=device)


def double(x, faulty):
    out = torch.empty_like(x)
    _double[(1,)](x, *state(x.device), out, next(CALLS), faulty)
    return out


def build(make):
    return {"x": make.tensor(32, contiguous=True)}


SPEC = dict(reference=lambda x: x * 2, dtypes=["float32"], guarantees=["cuda_graph"])
broken = kg.op(kernel=partial(double, faulty=True), name="broken", **SPEC)(build)
fixed = kg.op(kernel=partial(double, faulty=False), name="fixed", **SPEC)(build)
