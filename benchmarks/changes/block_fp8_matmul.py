"""SGLang's fp8 matrix product, with a scale for each block of 128."""

import torch
from stand_ins import load

import kernelgauge as kg

fp8 = load("sglang.srt.layers.quantization.fp8_kernel")
BLOCK = 128


def kernel(a, b, a_scales, b_scales):
    return fp8.w8a8_block_fp8_matmul(a, b, a_scales, b_scales, [BLOCK, BLOCK], torch.bfloat16)


def reference(a, b, a_scales, b_scales):
    a = a.float() * a_scales.repeat_interleave(BLOCK, 1)
    b = b.float() * b_scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return (a @ b.T).bfloat16()


@kg.op(
    kernel=kernel,
    reference=reference,
    params={
        "m": kg.size(1, 16),
        "n": kg.size(BLOCK, 2 * BLOCK, multiple_of=BLOCK),
        "k": kg.size(BLOCK, 2 * BLOCK, multiple_of=BLOCK),
    },
    dtypes=["bfloat16"],
    workloads=[{"m": 16, "n": 7168, "k": 2048}],
    headroom=1,
    gpus=["b200"],
)
def block_fp8_matmul(make, m, n, k):
    values = dict(dtype=torch.float8_e4m3fn, contiguous=True)
    scales = dict(dtype=torch.float32, low=1e-3, high=1, contiguous=True)
    return {
        "a": make.tensor(m, k, **values),
        "b": make.tensor(n, k, **values),
        "a_scales": make.tensor(m, k // BLOCK, **scales),
        "b_scales": make.tensor(n // BLOCK, k // BLOCK, **scales),
    }
