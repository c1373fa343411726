"""A failure says what its inputs hold."""

import numpy as np
import pytest
import torch

from kernelgauge.generate.float4 import FLOAT4
from kernelgauge.generate.values import ALL_VALUES, E8M0, fill
from kernelgauge.model.case import Case, Sample, TensorSpec
from kernelgauge.trial.failures import circumstances
from kernelgauge.trial.value_words import values_in_words


def test_a_failure_gives_the_size_of_an_input_that_is_far_from_zero():
    k = torch.tensor([[-2811.0, -2812.5], [-2810.0, -2811.5]]).T
    specs = {"k": TensorSpec("very negative", "transposed")}
    sample = Sample(Case({}, k.dtype), [{"q": torch.ones(2), "k": k}], specs=specs)
    assert circumstances(sample, {}) == ("k: about -2,800, transposed (strides (1, 2))",)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, FLOAT4, E8M0])
def test_every_kind_of_value_can_be_said_in_every_dtype(dtype):
    for kind in ALL_VALUES:
        words = values_in_words(kind, fill(kind, (3, 8), dtype, np.random.default_rng(0)))
        assert words and "{" not in words and "nan" not in words
