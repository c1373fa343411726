"""Dropout: a kernel with random numbers of its own, which no reference can repeat.

So there is no reference. `properties` say what any right answer looks like.
"""

import math

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _dropout(x_ptr, out_ptr, n, p, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n).to(tl.float32)
    tl.store(out_ptr + at, tl.where(tl.rand(seed, at) >= p, x / (1 - p), 0.0), mask=at < n)


def triton_dropout(x, p, seed):
    out, n = x.new_empty(x.shape), x.numel()
    _dropout[(triton.cdiv(n, 1024),)](x.contiguous(), out, n, p, seed, BLOCK=1024)
    return out


def kept_values_are_scaled(inputs, result):
    kept = result != 0
    scaled = (inputs["x"].float() / (1 - inputs["p"])).to(result.dtype)
    torch.testing.assert_close(result[kept], scaled[kept])


def about_p_is_dropped(inputs, result):
    n, p = result.numel(), inputs["p"]
    dropped = int((result == 0).sum())
    assert abs(dropped - n * p) <= 6 * math.sqrt(n * p * (1 - p)) + 3, f"{dropped} of {n} dropped"


def the_seed_decides(inputs, result):
    assert torch.equal(triton_dropout(**inputs), result)


@kg.op(
    kernel=triton_dropout,
    properties=[kept_values_are_scaled, about_p_is_dropped, the_seed_decides],
    params={"n": kg.size(0, 8192), "p": [0.1, 0.5], "seed": [1234, 2**31 - 1]},
    workloads=[{"n": 1 << 24, "dtype": "bfloat16"}],
)
def dropout(make, n, p, seed):
    return {"x": make.tensor(n, low=0.01), "p": p, "seed": seed}  # no zeros: zero means dropped
