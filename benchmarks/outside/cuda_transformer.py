"""Kernels of DeepSpeed's transformer inference. They say that rows are a multiple of 8 long."""

import torch
import torch.nn.functional as F
from declaring import declare, rms, tensors
from source_packages import BINDINGS, HALF_OPERATORS, source_package
from torch.utils.cpp_extension import load

import kernelgauge as kg

CSRC = source_package("deepspeed-0.20.4") / "csrc"
INFERENCE = CSRC / "transformer/inference"
KERNELS = [INFERENCE / f"csrc/{name}.cu" for name in ("gelu", "layer_norm", "rms_norm", "softmax")]
ROWS = {"rows": kg.size(1, 24), "cols": kg.size(8, 1024, multiple_of=8)}
EPS, SCALE = 1e-6, 0.125

load(
    "deepspeed_inference",
    [str(source) for source in (BINDINGS / "transformer.cpp", *KERNELS)],
    extra_include_paths=[str(CSRC / "includes"), str(INFERENCE / "includes")],
    extra_cflags=["-DBF16_AVAILABLE"],
    extra_cuda_cflags=[*HALF_OPERATORS, "-DBF16_AVAILABLE", "--use_fast_math"],
    is_python_module=False,
)
ops = torch.ops.deepspeed_inference


def bias_gelu(x, bias):
    result = x.clone()
    ops.bias_gelu(result, bias)
    return result


def causal_softmax(scores):
    result = scores.clone()
    ops.softmax(result, SCALE, True)
    return result


def causal_softmax_formula(scores):
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return (scores * SCALE).masked_fill(future, -torch.inf).softmax(-1)


declare(
    "deepspeed_bias_gelu",
    bias_gelu,
    lambda x, bias: F.gelu(x + bias, approximate="tanh"),
    tensors("x", "bias", grad=False),
    ROWS,
)
declare(
    "deepspeed_layer_norm",
    lambda x, weight, bias: ops.layer_norm(x, weight, bias, EPS),
    lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, EPS),
    tensors("x", "weight", "bias", grad=False),
    ROWS,
)
declare(
    "deepspeed_rms_norm",
    lambda x, weight: ops.rms_norm(x, weight, EPS),
    lambda x, weight: rms(x, EPS) * weight,
    tensors("x", "weight", grad=False),
    ROWS,
)
declare(
    "deepspeed_softmax",
    causal_softmax,
    causal_softmax_formula,
    lambda make, heads, length: {"scores": make.tensor(1, heads, length, length, contiguous=True)},
    {"heads": kg.size(1, 2), "length": kg.size(1, 160)},
)
