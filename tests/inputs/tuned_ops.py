"""Ops whose launches a test changes through SETTINGS, to see what the gate makes of that."""

import torch
import triton
import triton.language as tl

import kernelgauge as kg

SETTINGS = {}
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _matmul(a_ptr, b_ptr, out_ptr, size, ROWS: tl.constexpr, COLS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.program_id(1).to(tl.int64) * COLS + tl.arange(0, COLS)[None, :]
    total = tl.zeros((ROWS, COLS), tl.float32)
    for first in range(0, size, 32):
        inner = first + tl.arange(0, 32)
        left = tl.load(a_ptr + row * size + inner[None, :])
        right = tl.load(b_ptr + inner[:, None] * size + col)
        total = tl.dot(left, right, total)
    tl.store(out_ptr + row * size + col, total)


def tile(rows=64, cols=64, stages=3):
    return triton.Config({"ROWS": rows, "COLS": cols}, num_stages=stages)


def run_matmul(a, b):
    out, size = torch.empty_like(a), len(a)
    kernel = triton.autotune([tile(*shape) for shape in SETTINGS.get("tiles", [()])], [])(_matmul)
    kernel[lambda meta: (size // meta["ROWS"], size // meta["COLS"])](a, b, out, size)
    return out


@kg.op(
    kernel=run_matmul,
    reference=lambda a, b: a @ b,
    params={"size": kg.size(128, 256, multiple_of=128)},
    workloads=[{"size": 4096, "dtype": "bfloat16"}],
)
def matmul(make, size):
    return {name: make.tensor(size, size, contiguous=True) for name in "ab"}


@triton.jit
def _exp(x_ptr, out_ptr, rows, cols, TIMES: tl.constexpr, BASE_2: tl.constexpr, BY_4: tl.constexpr):
    if BY_4:
        cols = cols // 4 * 4
    col = tl.arange(0, 1024)
    for row in range(tl.program_id(0).to(tl.int64), rows, tl.num_programs(0)):
        x = tl.load(x_ptr + row * cols + col, mask=col < cols)
        for _ in tl.static_range(TIMES):
            if BASE_2:
                x = tl.exp2(x * -LOG2_E)
            else:
                x = tl.exp(-x)
        tl.store(out_ptr + row * cols + col, x, mask=col < cols)


def run_exp(x):
    out, (rows, cols) = torch.empty_like(x), x.shape
    by_4 = SETTINGS.get("by_4", False) and cols % 4 == 0
    grid = (SETTINGS.get("programs", rows),)
    _exp[grid](x, out, rows, cols, SETTINGS.get("times", 1), SETTINGS.get("base_2", False), by_4)
    return out


@kg.op(
    kernel=run_exp,
    reference=lambda x: torch.exp(-x),
    params={"rows": kg.size(1, 8), "cols": kg.size(1, 1024)},
    workloads=[{"rows": 32768, "cols": 1000, "dtype": "float32"}],
)
def exp(make, rows, cols):
    return {"x": make.tensor(rows, cols, contiguous=True)}
