from typing import Any

import kernelgauge as kg
from kernelgauge import kernels, reference
from kernelgauge.suites._baselines import baselines
from kernelgauge.suites._promises import IN_A_MODEL


@kg.op(
    kernel=kernels.linear,
    reference=reference.linear,
    params={
        "rows": kg.size(0, 300),
        "outs": kg.size(0, 300),
        "ins": kg.size(0, 300),
        "bias": [True, False],
        "activation": ["gelu", "gelu_tanh", None],
    },
    cases=[
        # More than one band of row tiles, then a weight large enough not to be split by tokens.
        {"rows": 1200, "outs": 260, "ins": 24, "bias": True, "activation": "gelu"},
        {"rows": 5, "outs": 8600, "ins": 40, "bias": True, "activation": None},
        # Rows that descriptors can read: several tiles each way, then more tiles than programs.
        {"rows": 200, "outs": 264, "ins": 328, "bias": True, "dtype": "bfloat16"},
        {"rows": 17000, "outs": 8, "ins": 8, "activation": None, "dtype": "float16"},
        # More row tiles than programs, for the bias gradient.
        {"rows": 300, "outs": 8600, "ins": 1, "activation": None, "dtype": "float32"},
    ],
    workloads=[
        {"rows": 32768, "outs": 4096, "ins": 1024, "dtype": "float16"},  # BERT large
        # GPT-NeoX 20B
        {"rows": 8192, "outs": 24576, "ins": 6144, "activation": "gelu_tanh", "dtype": "bfloat16"},
        # The output projection of Llama 3 8B
        {
            "rows": 16384,
            "outs": 4096,
            "ins": 4096,
            "bias": False,
            "activation": None,
            "dtype": "bfloat16",
        },
    ],
    dry_runs=[
        {"rows": 2**31 + 64},
        {"rows": 130, "outs": 2**26, "activation": None},
        {"outs": 130, "ins": 2**26, "activation": None},
        {"outs": 2**16, "ins": 2**15 + 64, "dtype": "bfloat16"},
    ],
    guarantees=IN_A_MODEL,
    baselines=baselines(reference.linear),
)
def linear(
    make: kg.Make, rows: int, outs: int, ins: int, bias: bool, activation: str | None
) -> dict[str, Any]:
    return {
        "x": make.tensor(rows, ins, grad=True),
        "weight": make.tensor(outs, ins, grad=True),
        "bias": make.tensor(outs, grad=True) if bias else None,
        "activation": activation,
    }
