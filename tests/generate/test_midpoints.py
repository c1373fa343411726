"""The kind of value that makes quantisers break ties."""

import ml_dtypes
import numpy as np
import pytest
import torch

from kernelgauge.generate.values import fill


def grid_of(dtype, codes):
    numbers = np.arange(codes, dtype=np.uint8).view(dtype).astype(np.float64)
    return torch.from_numpy(numbers[np.isfinite(numbers)])


GRIDS = {
    "e2m1": grid_of(ml_dtypes.float4_e2m1fn, 8),
    "e4m3": grid_of(ml_dtypes.float8_e4m3fn, 128),
    "e5m2": grid_of(ml_dtypes.float8_e5m2, 128),
    "int8": torch.arange(128.0).double(),
    "int4": torch.arange(8.0).double(),
}


def drawn(shape, dtype=torch.float32, low=None, high=None):
    rngs = map(np.random.default_rng, range(20))
    return [fill("midpoints", shape, dtype, rng, low, high).double() for rng in rngs]


def share_of_ties(blocks, grid, rule="divides"):
    amax = blocks.abs().amax(-1, keepdim=True)
    scale = amax / grid[-1]
    if rule == "floor":
        scale = (amax.log2().floor() - grid[-1].log2().floor()).exp2()
    return torch.isin(blocks.abs() / scale, (grid[1:] + grid[:-1]) / 2).double().mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", GRIDS)
def test_most_tensors_have_ties_under_every_rule_for_the_scale(name, dtype):
    for low, high in [(None, None), (-1, 1), (0, None), (None, -1e-4)]:
        tensors = drawn((6, 256), dtype, low, high)
        for block in (16, 32, 128, 256):
            for rule, least in (("divides", 10), ("floor", 20)):
                shares = [share_of_ties(x.view(-1, block), GRIDS[name], rule) for x in tensors]
                assert sum(share > 0.03 for share in shares) >= least


@pytest.mark.parametrize("name", GRIDS)
def test_some_have_ties_for_a_scale_of_the_whole_or_of_a_column(name):
    tensors = drawn((64, 48))
    assert any(share_of_ties(x.flatten(), GRIDS[name]) > 0.1 for x in tensors)
    assert any(share_of_ties(x.T, GRIDS[name]) > 0.1 for x in tensors)


@pytest.mark.parametrize("cols", [1, 5, 16, 37])
def test_every_block_of_a_row_has_the_same_top_even_a_short_one(cols):
    for x in drawn((7, cols)):
        assert all(torch.equal(part.abs().amax(1), x.abs().amax(1)) for part in x.split(16, 1))
        assert torch.equal(x.bfloat16().double(), x)
