from dataclasses import replace

import pytest
import torch

from kernelgauge.bench.approval import Approval, CallSketch, Variant
from kernelgauge.bench.sketch import sketch_of

VALUES = torch.randn(300, 1000, generator=torch.Generator().manual_seed(0))


def call(result, *variants):
    return CallSketch({}, {"result": sketch_of(result)}, frozenset(variants))


def test_another_rounding_matches_and_a_small_error_does_not():
    assert call(VALUES * (1 + 2**-23)).matches(call(VALUES))
    assert call((VALUES * 1.0001).bfloat16()).matches(call(VALUES.bfloat16()))
    assert not call(VALUES * 1.001).matches(call(VALUES))
    assert not call(VALUES * 1.001).far_from(call(VALUES))


@pytest.mark.parametrize("left", [0.0, torch.nan])
def test_a_skipped_tail_is_far_off(left):
    skipped = VALUES.clone()
    skipped[-2:] = left
    assert call(skipped).far_from(call(VALUES)) == ["result"]


def test_an_output_that_drifts_from_call_to_call_is_held_to_nothing():
    first = call(VALUES)
    assert not first.varying_in(call(VALUES * (1 + 2**-23)))
    drifting = replace(first, erratic=first.varying_in(call(VALUES * 1.001)))
    assert not call(VALUES * 2).far_from(drifting)


def test_order_shape_and_single_integers_count():
    assert call(VALUES.roll(1)).far_from(call(VALUES))
    assert call(VALUES.view(1000, 300)).far_from(call(VALUES))
    codes = torch.arange(100_000)
    assert not call(codes + (codes == 77)).matches(call(codes))


@pytest.mark.parametrize(
    "tensor",
    [
        torch.zeros(0, 3),
        torch.tensor(True),
        torch.ones(3, dtype=torch.complex64),
        torch.ones(3).to(torch.float8_e4m3fn),
        torch.eye(3).to_sparse(),
    ],
    ids=["empty", "bool", "complex", "float8", "sparse"],
)
def test_any_tensor_matches_itself(tensor):
    assert call(tensor).matches(call(tensor.clone()))


def test_the_same_values_do_not_cover_a_config_that_was_never_judged():
    first, second, third = (Variant("k", f"BLOCK={size}", frozenset()) for size in (1, 2, 4))
    approval = Approval(frozenset([frozenset([first]), frozenset([second])]), call(VALUES, first))
    assert approval.covers(call(VALUES, second))
    assert not approval.covers(call(VALUES, first, second))
    assert approval.unjudged(call(VALUES, first, third)) == [third]
