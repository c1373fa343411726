"""What some of Liger's autograd Functions compute, in plain torch, for `capture --reference`."""

import torch
import torch.nn.functional as F


def dyt(x, alpha, gamma, beta):
    y = gamma.float() * torch.tanh(alpha.float() * x.float())
    return (y if beta is None else y + beta.float()).to(x.dtype)


def softmax(x):
    return x.softmax(-1)


def sparsemax(x, dim):
    z = x.float().movedim(dim, -1)
    sums = z.sort(descending=True).values.cumsum(-1)
    threshold = ((sums - 1) / torch.arange(1, z.shape[-1] + 1, device=x.device)).amax(-1, True)
    return (z - threshold).relu().movedim(-1, dim).to(x.dtype)


def relu_squared(x):
    return x.relu().square()


def poly_norm(x, weight, bias, eps=1e-6):
    powers = (F.rms_norm(x.float() ** (3 - at), x.shape[-1:], eps=eps) for at in range(3))
    return (sum(w * one for w, one in zip(weight.float(), powers, strict=True)) + bias).to(x.dtype)


def layer_norm(x, weight, bias, eps):
    return F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), eps).to(x.dtype)


def group_norm(x, weight, bias, num_channels, num_groups, eps):
    return F.group_norm(x.float(), num_groups, weight.float(), bias.float(), eps).to(x.dtype)


def geglu(a, b):
    return F.gelu(a, approximate="tanh") * b


def rms_norm(x, weight, eps, offset=0.0):
    y = F.rms_norm(x.float(), x.shape[-1:], eps=eps)
    return (y if weight is None else y * (weight.float() + offset)).to(x.dtype)


def swiglu(a, b):
    return F.silu(a) * b
