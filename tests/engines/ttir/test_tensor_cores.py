"""The card's own accumulation. `benchmarks/tensor_cores.py` holds it to recorded outputs."""

import pytest
import torch
import triton
import triton.language as tl
from checking import declare, kinds, search

import kernelgauge as kg


@triton.jit
def _product(a_ptr, b_ptr, out_ptr, depth, IMPRECISE: tl.constexpr, SLIP: tl.constexpr):
    side, k = tl.arange(0, 64), tl.arange(0, 128)
    total = tl.zeros([64, 64], tl.float32)
    for first in range(0, depth, 128):
        a = tl.load(a_ptr + side[:, None] * depth + first + k[None, :])
        b = tl.load(b_ptr + side[None, :] * depth + first + k[:, None])
        total = tl.dot(a, b, total, max_num_imprecise_acc=IMPRECISE)
    tl.store(out_ptr + side[:, None] * 64 + side[None, :], total * SLIP)


def product(a, b, imprecise=None, slip=1.0):
    out = a.new_empty(64, 64, dtype=torch.float32)
    _product[(1,)](a, b, out, a.shape[1], imprecise, slip)
    return out


def error(dtype, imprecise=None, **card):
    a, b = torch.rand(2, 64, 4096, generator=torch.Generator().manual_seed(0)).to(dtype)
    with kg.emulate(**card):
        return float((product(a, b, imprecise) / (a.double() @ b.double().T) - 1).abs().mean())


def test_hopper_loses_percents_of_a_long_fp8_sum_unless_it_is_promoted():
    assert 0.02 < error(torch.float8_e4m3fn) < 0.1
    assert 1e-4 < error(torch.float8_e4m3fn, imprecise=128) < 2e-3
    assert error(torch.float8_e4m3fn, gpu="b200") < 1e-6


def test_other_products_have_the_cards_bits_only_on_request():
    ideal = error(torch.float16)
    assert ideal < 2e-7
    assert (
        10 * ideal
        < error(torch.float16, exact_dot=True)
        < error(torch.float16, gpu="a100", exact_dot=True)
    )


@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_zeros_that_pad_a_tile_change_no_other_elements_bits(gpu):
    a, b = torch.randn(2, 64, 256, generator=torch.Generator().manual_seed(0))
    a[:, 150:] = 0
    padded_a, padded_b = a.clone(), b.clone()
    padded_a[20:], padded_b[33:], a[-1] = 0, 0, 1
    with kg.emulate(gpu):
        whole, padded = (
            product(*(tile.to(torch.float8_e4m3fn) for tile in pair))
            for pair in ((a, b), (padded_a, padded_b))
        )
    whole[20:], whole[:, 33:] = 0, 0
    assert torch.equal(padded, whole)


def search_fp8(kernel, depth, examples):
    def builder(make, depth):
        options = {"dtype": torch.float8_e4m3fn, "low": 0, "high": 1, "contiguous": True}
        return {name: make.tensor(64, depth, **options) for name in "ab"}

    op = declare(kernel, lambda a, b: a.float() @ b.float().T, builder, params={"depth": [depth]})
    return search(op, examples=examples, probes=False)


def test_the_room_for_the_cards_sums_hides_no_stale_state(in_tmp):
    def remembers_weights(a, b):
        return product(a, vars(b).setdefault("first_values", b.clone()))

    assert kinds(search_fp8(remembers_weights, 128, examples=12)) == ["mismatch"]


@pytest.mark.parametrize(("slip", "found"), [(1.0, []), (1.001, ["mismatch"])])
def test_the_judge_takes_it_for_ordinary_and_stays_sharp(slip, found, in_tmp):
    result = search_fp8(lambda a, b: product(a, b, slip=slip), 1024, examples=3)
    assert kinds(result) == found
    assert found or "accumulation on the H100 is the largest error, at" in result.notes[0]
