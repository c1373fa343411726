"""Host code rounds a float argument to float32, and may then amplify that error."""

import math
from types import ModuleType

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import kernelgauge as kg
from kernelgauge.bridge.cuda.entries import Entries


@triton.jit
def scale_kernel(x, out, factor, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + offsets) * factor)


def judge_bias_correction(error):
    """A builtin stands for the extension, so that nothing has to be built."""
    extension = ModuleType("extension")
    extension.take = math.fabs
    Entries(lambda name, arguments, call: call()).adopting(lambda: extension)

    def kernel(x, beta):
        correction = 1 - float(np.float32(extension.take(beta)))
        out = torch.empty_like(x)
        scale_kernel[(1,)](x, out, error / correction, BLOCK=len(x))
        return out

    inputs = {"x": torch.linspace(1, 2, 64), "beta": 0.999}
    kg.assert_matches(kernel, lambda x, beta: x / (1 - beta), inputs)


def test_the_rounding_of_a_scalar_is_no_fault_of_logic(in_tmp):
    judge_bias_correction(error=1.0)


def test_a_wrong_factor_is_still_found(in_tmp):
    with pytest.raises(AssertionError, match="mismatch"):
        judge_bias_correction(error=1.002)
