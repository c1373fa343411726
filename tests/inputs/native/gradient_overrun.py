"""A copy with a native backward pass.
Fault: backward copies an element too many, from past the upstream gradient to past its own.
"""

from functools import partial

import torch
from raw_memory import SPEC, floats

import kernelgauge as kg


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, extra):
        ctx.extra = extra
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad, count = grad.contiguous(), len(grad) + ctx.extra
        out = torch.zeros_like(grad)
        floats(out, count)[:] = floats(grad, count)
        return out, None


def kernel(x, faulty):
    return Copy.apply(x, faulty)


def with_grad(make, n):
    return {"x": make.tensor(n, grad=True)}


SPEC = SPEC | dict(reference=lambda x: x.clone())
broken = kg.op(kernel=partial(kernel, faulty=True), name="broken", **SPEC)(with_grad)
fixed = kg.op(kernel=partial(kernel, faulty=False), name="fixed", **SPEC)(with_grad)
