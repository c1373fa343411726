"""A user's library. With FIXED set its kernel is right; with SLOWER set it copies its input."""

import os

import torch
import triton
import triton.language as tl

FIXED, SLOWER = "FIXED" in os.environ, "SLOWER" in os.environ


@triton.jit
def _scale_rows(x_ptr, weight_ptr, out_ptr, cols, weights_read, BLOCK: tl.constexpr):
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * cols + col
    x = tl.load(x_ptr + offsets, mask=col < cols, other=0.0)
    weight = tl.load(weight_ptr + col, mask=col < weights_read, other=1.0)
    tl.store(out_ptr + offsets, x * weight, mask=col < cols)


def scale_rows(x, weight):
    x = x.contiguous().clone() if SLOWER else x.contiguous()
    out = torch.empty_like(x)
    rows, cols = x.shape
    # The fault: the weights of a last, partial block are never read.
    weights_read = cols if FIXED else cols // 16 * 16
    grid = (rows, triton.cdiv(cols, 16))
    _scale_rows[grid](x, weight.contiguous(), out, cols, weights_read, BLOCK=16)
    return out


def plain_scale_rows(x, weight):
    return x * weight


if __name__ == "__main__":
    from mylib import scale_rows

    for rows, cols in [(2, 16), (3, 32), (8, 64)]:
        scale_rows(torch.randn(rows, cols, device="cuda"), torch.randn(cols, device="cuda"))
