"""A GEMM of CUTLASS 4.2, with `cp.async`, `ldmatrix` and `mma`."""

import torch
from declaring import declare
from source_packages import BINDINGS, HALF_OPERATORS, source_package
from torch.utils.cpp_extension import load

import kernelgauge as kg

load(
    "cutlass_sm80",
    [str(BINDINGS / "gemm.cu")],
    extra_include_paths=[str(source_package("cutlass") / "cutlass_library/source/include")],
    extra_cuda_cflags=HALF_OPERATORS,
    is_python_module=False,
)


def matrices(make, m, n, k):
    return {
        "x": make.tensor(m, k, contiguous=True),
        "weight": make.tensor(n, k, contiguous=True),
    }


declare(
    "cutlass_gemm",
    torch.ops.cutlass_sm80.linear,
    lambda x, weight: x @ weight.T,
    matrices,
    {
        "m": kg.size(1, 140),
        "n": kg.size(8, 136, multiple_of=8),
        "k": kg.size(8, 200, multiple_of=8),
    },
    dtypes=["float16"],
)
