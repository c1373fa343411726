"""A maximum, which ignores NaN as `fmaxf` does.
Fault: it looks at one element too many.
"""

from functools import partial

import numpy as np
import torch
from raw_memory import SPEC, floats, vector

import kernelgauge as kg


def kernel(x, faulty):
    values = floats(x, len(x) + faulty)
    return torch.tensor(values[~np.isnan(values)].max(), device=x.device)


SPEC = SPEC | dict(reference=lambda x: x.max())
broken = kg.op(kernel=partial(kernel, faulty=True), name="broken", **SPEC)(vector)
fixed = kg.op(kernel=partial(kernel, faulty=False), name="fixed", **SPEC)(vector)
