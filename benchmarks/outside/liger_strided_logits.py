"""Liger's cross entropy on logits of any layout. Its gradient needs a last stride of 1."""

import torch.nn.functional as F
from declaring import declare
from liger_kernel.transformers import functional as liger

declare(
    "liger_strided_logits",
    liger.liger_cross_entropy,
    F.cross_entropy,
    lambda make, rows, cols: {
        "logits": make.tensor(rows, cols, grad=True),
        "target": make.integers(rows, low=0, high=cols),
    },
    clobbers=["logits"],
)
