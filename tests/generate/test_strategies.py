import random

import pytest
import torch
from checking import declare
from hypothesis import find, given, seed, settings

import kernelgauge as kg
from kernelgauge.strategies import cases, sizes, tensors

pytestmark = pytest.mark.usefixtures("in_tmp")


def smallest(strategy, kernel):
    def differs(inputs):
        return not torch.equal(kernel(**inputs), inputs["x"] * 2)

    inputs = find(strategy, differs, settings=settings(database=None), random=random.Random(0))
    with pytest.raises(AssertionError, match="mismatch"):
        kg.assert_matches(kernel, lambda x, **_: x * 2, inputs)
    return inputs


@seed(0)
@settings(deadline=None, database=None, max_examples=10)
@given(kg.strategies.tensors(sizes(1, 9), 4, grad=True, dtype=torch.bfloat16, low=0))
def test_a_right_kernel_passes_a_given_test(x):
    assert (x.dtype, x.requires_grad, bool(x.min() >= 0)) == (torch.bfloat16, True, True)
    kg.assert_matches(lambda x: x + x, lambda x: x * 2, {"x": x})


def test_a_tensor_shrinks_to_the_least_size_and_a_plain_layout():
    def loses_the_tail(x):
        return (x + x).where(torch.arange(x.shape[1]) < 20, 7)

    strategy = tensors(sizes(1, 9), sizes(3, 300, multiple_of=3)).map(lambda x: {"x": x})
    x = smallest(strategy, loses_the_tail)["x"]
    assert (x.shape, x.is_contiguous()) == ((1, 21), True)


@pytest.mark.long
def test_a_case_keeps_only_what_its_failure_needs():
    def wrong_if_strided(x, mode):
        return x + x if x.is_contiguous() or mode == "a" else x + 7

    params = {"n": kg.size(0, 100), "mode": ["a", "b", "c"]}
    op = declare(
        abs,
        abs,
        lambda make, n, mode: {"x": make.tensor(n), "mode": mode},
        params=params,
        where=lambda n: n != 2,
    )
    inputs = smallest(cases(op), wrong_if_strided)
    assert (inputs["mode"], inputs["x"].shape, inputs["x"].dtype) == ("b", (3,), torch.float32)
