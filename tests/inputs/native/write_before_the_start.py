"""A reversal.
Fault: the loop runs once too often, and writes before the result.
"""

from functools import partial

import numpy as np
import torch
from raw_memory import SPEC, floats, vector

import kernelgauge as kg


def kernel(x, faulty):
    out = torch.empty_like(x)
    floats(out, len(x) + faulty, -faulty)[:] = np.append(floats(x, len(x)), [0] * faulty)[::-1]
    return out


SPEC = SPEC | dict(reference=lambda x: x.flip(0))
broken = kg.op(kernel=partial(kernel, faulty=True), name="broken", **SPEC)(vector)
fixed = kg.op(kernel=partial(kernel, faulty=False), name="fixed", **SPEC)(vector)
