"""Doubles a temporary in place, in blocks of 8.
Fault: the last block is whole, so it rewrites what lies past the end.
"""

from functools import partial

import numpy as np
from raw_memory import SPEC, floats, vector

import kernelgauge as kg


def kernel(x, faulty):
    shifted = x + 1
    with np.errstate(all="ignore"):
        floats(shifted, len(x) + -len(x) % 8 * faulty)[:] *= 2
    return -shifted


SPEC = SPEC | dict(reference=lambda x: -2 * (x + 1))
broken = kg.op(kernel=partial(kernel, faulty=True), name="broken", **SPEC)(vector)
fixed = kg.op(kernel=partial(kernel, faulty=False), name="fixed", **SPEC)(vector)
