"""Right arithmetic in another order than a reference's."""

import math

import torch

LOG2E = math.log2(math.e)


def widened(function):
    def call(**inputs):
        dtype = next(iter(inputs.values())).dtype
        return function(*(tensor.float() for tensor in inputs.values())).to(dtype)

    return call


def two_pass_norm(x):
    centred = x - x.flip(-1).sum(-1, keepdim=True) * (1 / x.shape[-1])
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


class Flash(torch.autograd.Function):
    """The arithmetic of flash attention, with its narrow operands and its recomputation."""

    @staticmethod
    def forward(ctx, q, k, v, share):
        scores = q.float() @ k.float().T * (LOG2E / 4)
        top = scores.amax(-1, keepdim=True)
        weights = (scores - top).exp2()
        total = weights.sum(-1, keepdim=True)
        out = (weights.to(q.dtype).float() @ v.float() / total).to(q.dtype)
        ctx.save_for_backward(q, k, v, out, top + total.log2())
        ctx.share = share
        return out

    @staticmethod
    def backward(ctx, up):
        q, k, v, out, lse, wide_up = (t.float() for t in (*ctx.saved_tensors, up))
        p = (q @ k.T * (LOG2E / 4) - lse).exp2()
        delta = (out * wide_up).sum(-1, keepdim=True) * ctx.share
        ds = (p * (wide_up @ v.T - delta)).to(up.dtype).float()
        return ds @ k / 4, ds.T @ q / 4, p.to(up.dtype).float().T @ wide_up, None


def spelled_out(q, k, v):
    weights = (q @ k.T / 4 - (q @ k.T / 4).amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v
