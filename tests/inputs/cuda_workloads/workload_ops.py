"""CUDA ops whose faults show only at their workloads, each beside its fixed twin."""

from pathlib import Path

import torch
from torch.utils import cpp_extension

import kernelgauge as kg

FOLDER = Path(__file__).parent
extension = cpp_extension.load(
    "kernelgauge_workloads", [str(FOLDER / "bindings.cpp"), str(FOLDER / "kernels.cu")]
)
PARAMS = {"rows": kg.size(1, 8), "cols": kg.size(1, 300)}


def declare(name, kernel, reference, builder, rows, cols):
    workloads = [{"rows": rows, "cols": cols}]
    options = {"params": PARAMS, "dtypes": ["float32"], "workloads": workloads}
    kg.op(name=name, kernel=kernel, reference=reference, **options)(builder)


def matrix(make, rows, cols):
    return {"x": make.tensor(rows, cols)}


def pair(make, rows, cols):
    return {"x": make.tensor(rows, cols), "y": make.tensor(rows, cols)}


def weighted(make, rows, cols):
    return {"x": make.tensor(rows, cols), "weight": make.tensor(cols)}


def plus(x, y):
    return x + y


def normed(x, weight):
    return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6) * weight


declare("add_broken", lambda x, y: extension.add(x, y, 32), plus, pair, 1 << 15, 1 << 14)
declare("add_fixed", lambda x, y: extension.add(x, y, 64), plus, pair, 1 << 15, 1 << 14)
declare(
    "rows_broken", lambda x: extension.scale_rows(x, True), lambda x: 2 * x, matrix, 1 << 14, 4096
)
declare(
    "rows_fixed", lambda x: extension.scale_rows(x, False), lambda x: 2 * x, matrix, 1 << 14, 4096
)
declare("negate_broken", lambda x: extension.negate(x, True), lambda x: -x, matrix, 4096, 4096)
declare("negate_fixed", lambda x: extension.negate(x, False), lambda x: -x, matrix, 4096, 4096)
declare("norm", lambda x, weight: extension.rms_norm(x, weight), normed, weighted, 8192, 4096)
