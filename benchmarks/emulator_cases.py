"""The launches that the emulator's benchmarks time. `scale` multiplies the number of programs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl


@dataclass(frozen=True)
class Case:
    launch: Callable[[], object]
    result: torch.Tensor
    expected: Callable[[], torch.Tensor]
    nbytes: int  # of all its tensors


@triton.jit
def _rms_norm(x_ptr, weight_ptr, out_ptr, cols, eps, BLOCK: tl.constexpr):
    start = tl.program_id(0) * cols
    col = tl.arange(0, BLOCK)
    live = col < cols
    x = tl.load(x_ptr + start + col, mask=live, other=0.0)
    weight = tl.load(weight_ptr + col, mask=live, other=0.0)
    scale = tl.rsqrt(tl.sum(x * x, 0) / cols + eps)
    tl.store(out_ptr + start + col, x * scale * weight, mask=live)


@triton.jit
def _add(x_ptr, y_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    tl.store(out_ptr + at, tl.load(x_ptr + at, live) + tl.load(y_ptr + at, live), live)


@triton.jit
def _matmul(a_ptr, b_ptr, out_ptr, M, N, K, TILE: tl.constexpr, DEPTH: tl.constexpr):
    m = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    n = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH)
        a = tl.load(a_ptr + m * K + k[None, :], (m < M) & (k[None, :] < K), other=0.0)
        b = tl.load(b_ptr + k[:, None] * N + n, (k[:, None] < K) & (n < N), other=0.0)
        total = tl.dot(a, b, total)
    tl.store(out_ptr + m * N + n, total.to(tl.float16), (m < M) & (n < N))


@triton.jit
def _attention(q_ptr, k_ptr, v_ptr, out_ptr, length, scale, TILE: tl.constexpr, DIM: tl.constexpr):
    tile, head = tl.program_id(0), tl.program_id(1) * length * DIM
    row = tile * TILE + tl.arange(0, TILE)
    dim = tl.arange(0, DIM)[None, :]
    q = tl.load(q_ptr + head + row[:, None] * DIM + dim, row[:, None] < length, other=0.0)
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, DIM), tl.float32)
    for start in range(0, (tile + 1) * TILE, TILE):
        key = start + tl.arange(0, TILE)
        k = tl.load(k_ptr + head + key[:, None] * DIM + dim, key[:, None] < length, other=0.0)
        v = tl.load(v_ptr + head + key[:, None] * DIM + dim, key[:, None] < length, other=0.0)
        score = tl.where(row[:, None] >= key[None, :], tl.dot(q, k.T) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        weight = tl.exp(score - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        mass = mass * decay + tl.sum(weight, 1)
        total = tl.dot(weight.to(tl.float16), v, total * decay[:, None])
        peak = new_peak
    out = (total / mass[:, None]).to(tl.float16)
    tl.store(out_ptr + head + row[:, None] * DIM + dim, out, row[:, None] < length)


def rms_norm(rows: int, cols: int) -> Case:
    x, weight, out = torch.randn(rows, cols), torch.randn(cols), torch.empty(rows, cols)
    block = triton.next_power_of_2(cols)
    return Case(
        lambda: _rms_norm[(rows,)](x, weight, out, cols, 1e-6, BLOCK=block),
        out,
        lambda: torch.nn.functional.rms_norm(x, (cols,), weight, 1e-6),
        2 * x.nbytes + weight.nbytes,
    )


def vector_add(count: int) -> Case:
    x, y, out = torch.randn(count), torch.randn(count), torch.empty(count)
    grid = (triton.cdiv(count, 1024),)
    return Case(lambda: _add[grid](x, y, out, count, BLOCK=1024), out, lambda: x + y, 3 * x.nbytes)


def matmul(m: int, n: int, k: int) -> Case:
    a, b = torch.randn(m, k).half(), torch.randn(k, n).half()
    out = torch.empty(m, n, dtype=torch.float16)
    grid = (triton.cdiv(m, 64), triton.cdiv(n, 64))
    return Case(
        lambda: _matmul[grid](a, b, out, m, n, k, TILE=64, DEPTH=32),
        out,
        lambda: a.float() @ b.float(),
        a.nbytes + b.nbytes + out.nbytes,
    )


def attention(heads: int, length: int, dim: int) -> Case:
    q, k, v = (torch.randn(heads, length, dim).half() for _ in range(3))
    out, grid = torch.empty_like(q), (triton.cdiv(length, 64), heads)
    attend = torch.nn.functional.scaled_dot_product_attention
    return Case(
        lambda: _attention[grid](q, k, v, out, length, dim**-0.5, TILE=64, DIM=dim),
        out,
        lambda: attend(q.float(), k.float(), v.float(), is_causal=True),
        4 * q.nbytes,
    )


CASES: dict[str, Callable[[int], Case]] = {
    "RMSNorm 64 x 300": lambda scale: rms_norm(64 * scale, 300),
    "RMSNorm 1024 x 1024": lambda scale: rms_norm(1024 * scale, 1024),
    "vector add, 1M": lambda scale: vector_add(scale << 20),
    "fp16 matmul, 512 cubed": lambda scale: matmul(512 * scale, 512, 512),
    "causal attention, 8 x 256 x 64": lambda scale: attention(8 * scale, 256, 64),
}
