"""A norm, a rotary embedding and a quantiser of vLLM's."""

import torch
from declaring import rms
from source_packages import BINDINGS, HALF_OPERATORS, source_package
from torch.utils.cpp_extension import load

import kernelgauge as kg

CSRC = source_package("vllm-0.36.0") / "csrc"
KERNELS = [
    "layernorm_kernels.cu",
    "pos_encoding_kernels.cu",
    "quantization/w8a8/int8/scaled_quant.cu",
]
MACROS = ["-DUSE_CUDA", "-DTORCH_TARGET_VERSION=0x020B000000000000ULL"]
ROWS = {"rows": kg.size(1, 24), "cols": kg.size(1, 1024)}
EPS, POSITIONS = 1e-6, 64

load(
    "vllm_sample",
    [str(BINDINGS / "vllm.cpp"), *(str(CSRC / name) for name in KERNELS)],
    extra_include_paths=[str(CSRC)],
    extra_cflags=MACROS,
    extra_cuda_cflags=[*HALF_OPERATORS, *MACROS, "--expt-extended-lambda"],
    is_python_module=False,
)
ops = torch.ops.vllm_sample


def add_rms_norm(x, residual, weight):
    total = x.float() + residual.float()
    residual.copy_(total)
    x.copy_(rms(total, EPS) * weight.float())


@kg.op(
    kernel=lambda x, residual, weight: ops.add_rms_norm(x, residual, weight, EPS),
    reference=add_rms_norm,
    params=ROWS,
    mutates=["x", "residual"],
)
def vllm_fused_add_rms_norm(make, rows, cols):
    return {
        "x": make.tensor(rows, cols, contiguous="rows"),
        "residual": make.tensor(rows, cols, contiguous="rows"),
        "weight": make.tensor(cols, contiguous=True),
    }


def rope(positions, q, k, table, halves):
    cos, sin = table[positions, None].float().chunk(2, -1)
    for x in (q, k):
        first, second = x.chunk(2, -1) if halves else (x[..., ::2], x[..., 1::2])
        rotated = first * cos - second * sin, second * cos + first * sin
        first.copy_(rotated[0])
        second.copy_(rotated[1])


@kg.op(
    kernel=lambda positions, q, k, table, halves: ops.rope(
        positions, q, k, q.shape[-1], table, halves, 0, False
    ),
    reference=rope,
    params={
        "tokens": kg.size(1, 16),
        "head": kg.size(2, 128, multiple_of=2),
        "halves": [True, False],
    },
    mutates=["q", "k"],
)
def vllm_rotary_embedding(make, tokens, head, halves):
    return {
        "positions": make.integers(tokens, low=0, high=POSITIONS),
        "q": make.tensor(tokens, 4, head, contiguous=True),
        "k": make.tensor(tokens, 2, head, contiguous=True),
        "table": make.tensor(POSITIONS, head, low=-1, high=1, contiguous=True),
        "halves": halves,
    }


def fused_to_int8(x):
    codes = torch.empty_like(x, dtype=torch.int8)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    ops.to_int8(codes, x, scales, None)
    return codes, scales


def to_int8(x):
    """A row of zeros has codes and a scale of zero."""
    scales = x.float().abs().amax(-1, keepdim=True) / 127
    return (x.float() / torch.where(scales == 0, 1, scales)).round().to(torch.int8), scales


@kg.op(kernel=fused_to_int8, reference=to_int8, params=ROWS)
def vllm_dynamic_int8_quant(make, rows, cols):
    return {"x": make.tensor(rows, cols, contiguous=True)}
