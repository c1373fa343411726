"""A sum in blocks of 4.
Fault: the tail is masked by a product with zero, after it has been read.
"""

from functools import partial

import numpy as np
import torch
from raw_memory import SPEC, floats, vector

import kernelgauge as kg


def kernel(x, faulty):
    count = len(x) + -len(x) % 4 * faulty
    mask = np.arange(count) < len(x)
    with np.errstate(invalid="ignore"):
        return torch.tensor(
            (floats(x, count) * mask).sum(dtype=np.float64), device=x.device
        ).float()


SPEC = SPEC | dict(reference=lambda x: x.sum())
broken = kg.op(kernel=partial(kernel, faulty=True), name="broken", **SPEC)(vector)
fixed = kg.op(kernel=partial(kernel, faulty=False), name="fixed", **SPEC)(vector)
