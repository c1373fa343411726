"""A model whose norms were swapped for a kernel that is wrong only for small activations."""

import copy

import torch
import triton
import triton.language as tl
from torch import nn

import kernelgauge as kg

WIDTH = 32


@triton.jit
def _rms_norm(x_ptr, weight_ptr, out_ptr, eps, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + column
    x = tl.load(x_ptr + at).to(tl.float32)
    mean_square = tl.sum(x * x) / WIDTH
    scale = 1 / (tl.sqrt(mean_square) + eps)
    tl.store(out_ptr + at, x * scale * tl.load(weight_ptr + column))


class FusedNorm(nn.RMSNorm):
    def forward(self, x):
        out = torch.empty_like(x)
        _rms_norm[(len(x),)](x, self.weight, out, self.eps, WIDTH)
        return out


def with_fused_norms(model):
    for module in model.modules():
        if isinstance(module, nn.RMSNorm):
            module.__class__ = FusedNorm
    return model


def plain_model():
    torch.manual_seed(0)
    embedding = nn.Embedding(50, WIDTH)
    nn.init.normal_(embedding.weight, std=0.01)
    blocks = [nn.Sequential(nn.RMSNorm(WIDTH, 1e-5), nn.Linear(WIDTH, WIDTH)) for _ in range(2)]
    return nn.Sequential(embedding, *blocks).to("cuda", torch.bfloat16)


if __name__ == "__main__":
    with kg.emulate(), torch.no_grad():
        plain, tokens = plain_model(), torch.arange(16, device="cuda")
        patched = with_fused_norms(copy.deepcopy(plain))
        print(kg.assert_modules_match(patched, plain, tokens))
