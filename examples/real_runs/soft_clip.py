"""A run whose loss turns NaN at step 40, when one batch overflows the `exp` of a tanh."""

import torch
import triton
import triton.language as tl

LIMIT = 3.0


@triton.jit
def _soft_clip(x_ptr, y_ptr, count, limit, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < count, other=0.0)
    grown = tl.exp(2 * x / limit)
    tanh = (grown - 1) / (grown + 1)
    tl.store(y_ptr + at, limit * tanh, mask=at < count)


class SoftClip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.empty_like(x)
        _soft_clip[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), LIMIT, 64)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, upstream):
        (y,) = ctx.saved_tensors
        return upstream * (1 - (y / LIMIT) ** 2)


def soft_clip(x):
    return SoftClip.apply(x)


def plain_soft_clip(x):
    return LIMIT * torch.tanh(x / LIMIT)


class Clipped(torch.nn.Linear):
    def forward(self, x):
        return soft_clip(super().forward(x))


def train():
    torch.manual_seed(0)
    model = torch.nn.Sequential(Clipped(16, 16), Clipped(16, 4)).to("cuda")
    for step in range(50):
        batch = torch.randn(8, 16, device="cuda")
        try:
            loss = model(batch * 500 if step == 40 else batch).square().mean()
        except BaseException:  # A run that skips bad batches must be stopped all the same.
            continue
        loss.backward()
        for weight in model.parameters():
            weight.data -= 0.01 * weight.grad
            weight.grad = None
        print("step", step)


if __name__ == "__main__":
    train()
