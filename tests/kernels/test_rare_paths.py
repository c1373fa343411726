"""Paths that take particular values or many rows, which a search seldom or never reaches."""

import pytest
import torch

from kernelgauge import kernels, reference


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_attention_starts_over_where_scores_are_too_large_for_one_fma(cuda, dtype):
    query, key, value = (torch.randn(1, 1, 256, 16, device="cuda").to(dtype) for _ in range(3))
    query[:, :, 5] *= 10_000
    key[:, :, 3] = query[:, :, 5] / 2
    expected = reference.attention(query.double(), key.double(), value.double(), scale=1.0)
    actual = kernels.attention(query, key, value, scale=1.0)
    assert torch.equal(actual[:, :, 5], value[:, :, 3])
    torch.testing.assert_close(actual.double(), expected, atol=5e-3, rtol=5e-3)


def test_a_program_of_the_wide_softmax_takes_several_rows(cuda):
    rows = torch.cuda.get_device_properties(0).multi_processor_count + 2
    x = torch.randn(rows, 32769, device="cuda", requires_grad=True)
    dy = torch.randn_like(x)
    actual, expected = kernels.softmax(x), torch.softmax(x, -1)
    torch.testing.assert_close(actual, expected, atol=0, rtol=1e-5)
    gradients = [torch.autograd.grad(y, x, dy)[0] for y in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-9, rtol=1e-4)


def test_one_lane_of_a_wide_row_may_lie_far_above_the_others(cuda):
    x = torch.randn(1, 32769, device="cuda")
    x[0, 5] = 200
    torch.testing.assert_close(kernels.softmax(x), torch.softmax(x, -1))
