"""Small models for `kg.assert_modules_match`, each with a patched copy that may have a fault."""

import copy

import pytest
import torch
import triton
import triton.language as tl
from torch import nn

import kernelgauge as kg

WIDTH = 32


@triton.jit
def _rms_norm(x_ptr, weight_ptr, y_ptr, eps, WIDTH: tl.constexpr, FAULT: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    offsets = tl.program_id(0) * WIDTH + columns
    x = tl.load(x_ptr + offsets).to(tl.float32)
    mean_square = tl.sum(x * x) / WIDTH
    if FAULT == "eps":
        scale = 1 / (tl.sqrt(mean_square) + eps)
    else:
        scale = tl.rsqrt(mean_square + eps)
    if FAULT == "stray":
        offsets += 1
    tl.store(y_ptr + offsets, x * scale * tl.load(weight_ptr + columns))


class KernelNorm(nn.Module):
    """It has no backward pass, and so cuts the autograd graph."""

    def __init__(self, plain, fault=""):
        super().__init__()
        self.weight, self.eps, self.fault = plain.weight, plain.eps, fault

    def forward(self, rows):
        y = torch.empty_like(rows)
        _rms_norm[(len(rows),)](rows, self.weight, y, self.eps, WIDTH, self.fault)
        return y


def stack_of_norms(fault, device="cpu", dtype=torch.bfloat16, blocks=2):
    """The patched model, its twin and their input. Only the first norm sees small values."""
    torch.manual_seed(0)
    layers = [nn.Embedding(50, WIDTH)]
    for _ in range(blocks):
        layers.append(nn.Sequential(nn.RMSNorm(WIDTH, 1e-5), nn.Linear(WIDTH, WIDTH), nn.SiLU()))
    plain = nn.Sequential(*layers).to(device, dtype).requires_grad_(False)
    plain[0].weight *= 0.02
    patched = copy.deepcopy(plain)
    for block in patched[1:]:
        block[0] = KernelNorm(block[0], fault)
    return patched, plain, torch.arange(12, device=device)


class _Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        ctx.fault = fault
        ctx.save_for_backward(x.clone())
        y = x * x.sigmoid() * (1.01 if fault == "forward" else 1)
        if fault == "overwrites input":
            x.data.zero_()
        return y

    @staticmethod
    def backward(ctx, upstream):
        [x] = ctx.saved_tensors
        slope = x.sigmoid() * (1 + x * (1 - x.sigmoid()))
        if ctx.fault == "overwrites upstream":
            return upstream.mul_(slope), None
        if ctx.fault == "large upstream":
            upstream = upstream.clamp(-100, 100)
        return upstream * slope * (1.01 if ctx.fault == "backward" else 1), None


def fused_silu(x, fault=""):
    return _Silu.apply(x, fault)


class FusedSilu(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.fault = fault

    def forward(self, values):
        return fused_silu(values, self.fault)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


def twins(make):
    """Two equal models."""
    torch.manual_seed(0)
    plain = make()
    return copy.deepcopy(plain), plain


def blocks(*faults):
    """A block for each fault, with a fused activation."""
    patched, plain = twins(lambda: nn.Sequential(*(Block() for _ in faults)))
    for block, fault in zip(patched, faults, strict=True):
        block.act = FusedSilu(fault)
    return patched, plain


def rows(*shape, dtype=torch.float32):
    return torch.randn(shape or (4, 8), generator=torch.Generator().manual_seed(1)).to(dtype)


def failure(*args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        kg.assert_modules_match(*args, **kwargs)
    return str(caught.value)
