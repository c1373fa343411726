"""A softmax that overflows float16 at its end, after a running maximum that starts as -inf."""

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _softmax_kernel(x_ptr, out_ptr, cols, STAGING: tl.constexpr):
    start = tl.program_id(0) * cols
    top, total = tl.full((1,), -float("inf"), tl.float32), tl.full((1,), 1.0, tl.float32)
    for first in range(0, cols, 16):
        x = tl.load(x_ptr + start + first + tl.arange(0, 16)).to(tl.float32)
        raised = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - raised) + tl.sum(tl.exp(x - raised))
        top = raised
    for first in range(0, cols, 16):
        at = start + first + tl.arange(0, 16)
        weight = tl.exp(tl.load(x_ptr + at).to(tl.float32) - top) / total
        staged = (weight * 2.0**17).to(STAGING)  # the guilty line
        tl.store(out_ptr + at, staged.to(tl.float32) * 2.0**-17)


def softmax(x, staging):
    out = torch.empty_like(x)
    _softmax_kernel[(len(x),)](x, out, x.shape[1], staging)
    return out


def scores(make, cols):
    return {"x": make.tensor(2, cols, low=-20, high=20, contiguous=True)}


OPTIONS = dict(reference=lambda x: x.softmax(1), params={"cols": [16, 48]}, dtypes=["float16"])
kg.op(name="broken", kernel=lambda x: softmax(x, tl.float16), **OPTIONS)(scores)
kg.op(name="fixed", kernel=lambda x: softmax(x, tl.float32), **OPTIONS)(scores)
