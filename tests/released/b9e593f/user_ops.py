"""A user's declarations. With MENDED set they are right; with SLOWER set, one makes a copy."""

import os
import signal

import torch
import triton
import triton.language as tl

import kernelgauge as kg

MENDED, SLOWER = "MENDED" in os.environ, "SLOWER" in os.environ


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=[])
@triton.jit
def _double(x_ptr, out_ptr, cols, LAST: tl.constexpr, BLOCK: tl.constexpr):
    col = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(1) * cols + col
    x = tl.load(x_ptr + at, mask=col < min(cols, LAST), other=0.0)
    tl.store(out_ptr + at, x * 2, mask=col < cols)


def double(x, last=1 << 30):
    x = x.contiguous().clone() if SLOWER else x.contiguous()
    out = torch.empty_like(x)
    rows, cols = x.shape
    _double[lambda meta: (triton.cdiv(cols, meta["BLOCK"]), rows)](x, out, cols, last)
    return out


def declare(name, kernel, grad=False, **options):
    params = {"rows": kg.size(1, 4), "cols": kg.size(1, 40)}
    options.setdefault("reference", lambda x: x * 2)
    kg.op(name=name, kernel=kernel, params=params, dtypes=["float32"], **options)(
        lambda make, rows, cols: {"x": make.tensor(rows, cols, grad=grad)}
    )


declare("right", double, workloads=[{"rows": 1024, "cols": 1024}])
declare("tail", lambda x: double(x, 1 << 30 if MENDED else 20))
declare("gradient", lambda x: x + (x if MENDED else x.detach()), grad=True)
declare("crash", lambda x: x * 2 if MENDED else os.kill(os.getpid(), signal.SIGSEGV))
declare(
    "grid",
    lambda x: double(x.reshape(1, -1)).view(x.shape) if MENDED else double(x),
    workloads=[{"rows": 70000, "cols": 16}],
)
declare(
    "steps",
    lambda x: x.mul_(0.5 if MENDED or x.abs().max() > 0.1 else 0.25),
    reference=lambda x: x.mul_(0.5),
    mutates=["x"],
    steps=4,
)
