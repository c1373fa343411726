"""Each op of faults.cu, as `NAME_broken` and `NAME_fixed`."""

import torch
from cuda_extension import extension

import kernelgauge as kg


def twins(name, reference, params, dtype="float32"):
    def declare(builder):
        for suffix, is_broken in {"broken": True, "fixed": False}.items():

            def kernel(is_broken=is_broken, **inputs):
                return getattr(extension(), name)(*inputs.values(), is_broken)

            options = {"reference": reference, "params": params, "dtypes": [dtype]}
            kg.op(name=f"{name}_{suffix}", kernel=kernel, **options)(builder)

    return declare


def matrix(make, rows, cols):
    return {"x": make.tensor(rows, cols)}


def dequantised(x, codes):
    return (x.double() * 2.0 ** (codes.double().unsqueeze(1) - 127)).float()


@twins("dequantise", dequantised, {"rows": kg.size(1, 40)})
def with_codes(make, rows):
    x = make.tensor(rows, 32, low=-448, high=448)
    return {"x": x, "codes": make.integers(rows, low=0, high=240, dtype=torch.uint8)}


@twins(
    "softmax",
    lambda x, scale: (x * scale).softmax(1),
    {"rows": kg.size(1, 4), "cols": kg.size(1, 100), "scale": [1.0, 1024.0]},
)
def with_scale(make, rows, cols, scale):
    return {"x": make.tensor(rows, cols), "scale": scale}


@twins("add_bias", lambda x, bias: x + bias, {"rows": kg.size(1, 4), "cols": kg.size(1, 64)})
def with_bias(make, rows, cols):
    return {"x": make.tensor(rows, cols), "bias": make.tensor(cols)}


WIDE = {"rows": kg.size(1, 3), "cols": kg.size(1, 1100)}
twins("double_rows", lambda x: 2 * x, WIDE)(matrix)
twins("triple", lambda x: 3 * x, WIDE, "bfloat16")(matrix)
twins("sum_rows", lambda x: x.sum(1), WIDE, "bfloat16")(matrix)
