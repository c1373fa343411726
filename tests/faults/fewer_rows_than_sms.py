"""A scale and a bias for each column.
Fault: the bias gradient has one partial sum for each SM, and with fewer rows than SMs some of
them are never written.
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


@triton.jit
def _partial_sums(dy_ptr, parts_ptr, rows, cols, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        total += tl.load(dy_ptr + row * cols + col, mask=col < cols).to(tl.float32)
    tl.store(parts_ptr + tl.program_id(0) * cols + col, total, mask=col < cols)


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
        rows, cols = x.shape
        sms = torch.cuda.get_device_properties(x.device).multi_processor_count
        programs = min(rows, sms)
        parts = x.new_empty(sms if ctx.faulty else programs, cols, dtype=torch.float32)
        block = triton.next_power_of_2(cols)
        _partial_sums[(programs,)](dy.contiguous(), parts, rows, cols, BLOCK=block)
        return dy * weight, (dy.float() * x.float()).sum(0), parts.sum(0), None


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
