"""Two healthy ops, which bench_regressions.py edits to plant one regression at a time."""

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _gated_norm(x_ptr, gate_ptr, out_ptr, cols, eps, BLOCK: tl.constexpr):
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, live = row * cols + col, col < cols
    x = tl.load(x_ptr + at, mask=live, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / cols + eps)
    gate = tl.load(gate_ptr + at, mask=live, other=0.0).to(tl.float32)
    tl.store(out_ptr + at, x * scale * gate, mask=live)


@triton.jit
def _norm(x_ptr, out_ptr, cols, eps, BLOCK: tl.constexpr):
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * cols + col, mask=col < cols, other=0.0).to(tl.float32)
    tl.store(out_ptr + row * cols + col, x * tl.rsqrt(tl.sum(x * x) / cols + eps), mask=col < cols)


@triton.jit
def _multiply(x_ptr, y_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    product = tl.load(x_ptr + at, mask=at < count) * tl.load(y_ptr + at, mask=at < count)
    tl.store(out_ptr + at, product, mask=at < count)


def fused_gated_norm(x, gate):
    x, gate = x.contiguous(), gate.contiguous()
    rows, cols = x.shape
    out, block = torch.empty_like(x), triton.next_power_of_2(cols)
    _gated_norm[(rows,)](x, gate, out, cols, 1e-6, BLOCK=block, num_warps=16)
    return out


def torch_gated_norm(x, gate):
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
    return (x.float() * scale * gate.float()).to(x.dtype)


@kg.op(
    kernel=fused_gated_norm,
    reference=torch_gated_norm,
    params={"rows": kg.size(1, 16), "cols": kg.size(1, 1024)},
    workloads=[{"rows": 16384, "cols": 8192, "dtype": "bfloat16"}],
)
def gated_norm(make, rows, cols):
    return {"x": make.tensor(rows, cols), "gate": make.tensor(rows, cols)}


def fused_square_all(tensors):
    tensors = [tensor.contiguous() for tensor in tensors]
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_empty(sum(sizes))
    start = 0
    for index, tensor in enumerate(tensors):
        grid = (triton.cdiv(sizes[index], 1024),)
        _multiply[grid](tensor, tensor, flat[start:], sizes[index], BLOCK=1024)
        start += sizes[index]
    return flat


@kg.op(
    kernel=fused_square_all,
    reference=lambda tensors: torch.cat([tensor * tensor for tensor in tensors]),
    params={"count": kg.size(1, 6), "size": kg.size(1, 2048)},
    workloads=[{"count": 128, "size": 65536, "dtype": "float32"}],
)
def square_all(make, count, size):
    return {"tensors": [make.tensor(size) for _ in range(count)]}
