"""A sum whose order changes from run to run, as with atomics.
Fault: one run in three loses an update.
"""

import itertools
from functools import partial

import numpy as np
import torch
from raw_memory import SPEC, floats, vector

import kernelgauge as kg

CALLS = itertools.count()


def kernel(x, faulty):
    call, values = next(CALLS), floats(x, len(x))
    lost = faulty and call % 3 == 2 and len(x) > 1
    return torch.tensor(np.roll(values, call)[lost:].cumsum()[-1], device=x.device)


SPEC = SPEC | dict(reference=lambda x: x.sum())
broken = kg.op(kernel=partial(kernel, faulty=True), name="broken", **SPEC)(vector)
fixed = kg.op(kernel=partial(kernel, faulty=False), name="fixed", **SPEC)(vector)
