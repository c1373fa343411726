"""A CUDA extension, which is checked with a GPU or without. With no nvcc, its C++ twin is.

The first import builds it, which takes a C++ compiler.
"""

from pathlib import Path

import torch
from torch.utils import cpp_extension

import kernelgauge as kg

# With no GPU, kernelgauge tells this file that there is one, and finds nvcc for it.
WITH_CUDA = torch.cuda.is_available() and cpp_extension.CUDA_HOME is not None
SUFFIXES = [".cpp", ".cu"] if WITH_CUDA else [".cpp"]

cpp_extension.load(
    "kernelgauge_row_scale",
    [str(Path(__file__).with_suffix(suffix)) for suffix in SUFFIXES],
    extra_cflags=["-O2"],
    extra_cuda_cflags=["-lineinfo"],  # so that `--sanitize` names lines
    is_python_module=False,
)


def reference(x, eps):
    wide = x.float()
    return (wide / (wide.abs().amax(-1, keepdim=True) + eps)).to(x.dtype)


@kg.op(
    kernel=lambda x, eps: torch.ops.example.row_scale(x, eps),
    reference=reference,
    params={"rows": kg.size(0, 64), "cols": kg.size(1, 1024)},
    workloads=[{"rows": 1024, "cols": 1024, "dtype": "float32"}],
)
def row_scale(make, rows, cols):
    return {"x": make.tensor(rows, cols), "eps": 1e-6}
