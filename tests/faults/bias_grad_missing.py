"""A scale and a bias for each column.
Fault: backward returns None for the bias.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _affine(x_ptr, w_ptr, b_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    start, col = tl.program_id(0) * cols, tl.arange(0, BLOCK)
    x = tl.load(x_ptr + start + col, mask=col < cols).to(tl.float32)
    w = tl.load(w_ptr + col, mask=col < cols).to(tl.float32)
    b = tl.load(b_ptr + col, mask=col < cols).to(tl.float32)
    tl.store(out_ptr + start + col, x * w + b, mask=col < cols)


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, faulty):
        x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
        rows, cols = x.shape
        out = x.new_empty(rows, cols)
        _affine[(rows,)](x, weight, bias, out, cols, BLOCK=triton.next_power_of_2(cols))
        ctx.save_for_backward(x, weight)
        ctx.faulty = faulty
        return out

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        db = None if ctx.faulty else dy.float().sum(0)
        return dy * weight, (dy.float() * x.float()).sum(0), db, None


def affine(x, weight, bias, faulty):
    return Affine.apply(x, weight, bias, faulty)


def reference(x, weight, bias):
    return (x.float() * weight.float() + bias.float()).to(x.dtype)


def build(make, rows, cols):
    return {
        "x": make.tensor(rows, cols, grad=True),
        "weight": make.tensor(cols, grad=True),
        "bias": make.tensor(cols, grad=True),
    }


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(affine, faulty=faulty),
        reference=reference,
        params={"rows": kg.size(0, 200), "cols": kg.size(1, 64)},
        workloads=[{"rows": 8192, "cols": 4096}],
    )(build)
