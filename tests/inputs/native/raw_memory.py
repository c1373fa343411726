"""What the cases here use for native code: raw memory, at an offset from a tensor's address."""

import ctypes

import numpy as np

import kernelgauge as kg

SPEC = dict(params={"n": kg.size(1, 300)}, dtypes=["float32"])


def floats(tensor, count, start=0):
    memory = (ctypes.c_float * count).from_address(tensor.data_ptr() + 4 * start)
    return np.ctypeslib.as_array(memory)


def vector(make, n):
    return {"x": make.tensor(n, contiguous=True)}
