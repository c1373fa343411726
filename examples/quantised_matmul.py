"""A product with int8 weights. Integer inputs stay as they are in the float64 oracle.

In float32 the kernel uses TF32 tensor cores, and `kg.tol` says so. Take that line out to see the
check fail.
"""

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _matmul(x_ptr, w_ptr, scale_ptr, out_ptr, m, n, k, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    col = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, k, TILE):
        inner = first + tl.arange(0, TILE)
        x = tl.load(x_ptr + row * k + inner[None, :], (row < m) & (inner[None, :] < k), other=0)
        w = tl.load(w_ptr + inner[:, None] * n + col, (inner[:, None] < k) & (col < n), other=0)
        total = tl.dot(x, w.to(x.dtype), total)
    scale = tl.load(scale_ptr + col, mask=col < n)
    tl.store(out_ptr + row * n + col, total * scale, mask=(row < m) & (col < n))


def triton_matmul(x, weight, scale):
    (m, k), n = x.shape, weight.shape[1]
    out, grid = x.new_empty(m, n), (triton.cdiv(m, 64), triton.cdiv(n, 64))
    _matmul[grid](x.contiguous(), weight, scale.contiguous(), out, m, n, k, TILE=64)
    return out


def torch_matmul(x, weight, scale):
    return (x.float() @ weight.float() * scale).to(x.dtype)


@kg.op(
    kernel=triton_matmul,
    reference=torch_matmul,
    params={"m": kg.size(0, 150), "n": kg.size(1, 150), "k": kg.size(1, 200)},
    tolerance=kg.tol(precision="tf32", reason="float32 activations use the tensor cores"),
    workloads=[{"m": 4096, "n": 4096, "k": 4096, "dtype": "float16"}],
)
def quantised_matmul(make, m, n, k):
    return {
        "x": make.tensor(m, k),
        "weight": make.integers(k, n, low=-128, high=128, dtype=torch.int8),
        "scale": make.tensor(n, dtype=torch.float32, low=1e-4, high=1e-2),
    }
