"""Helion's kernels. With Helion installed, `pytest --kg-emulate` runs this file."""

import helion
import helion.language as hl
import torch

kernel = helion.kernel(autotune_effort="none")


@kernel
def add(x, y):
    out = torch.empty_like(x)
    for tile in hl.tile(x.size()):
        out[tile] = x[tile] + y[tile] + torch.ones_like(x[tile])
    return out


@kernel
def matmul(x, y):
    m, k = x.size()
    out = torch.empty([m, y.size(1)], dtype=x.dtype, device=x.device)
    for rows, cols in hl.tile([m, y.size(1)]):
        total = hl.zeros([rows, cols], dtype=torch.float32)
        for depth in hl.tile(k):
            total = torch.addmm(total, x[rows, depth], y[depth, cols])
        out[rows, cols] = total
    return out


@kernel
def softmax(x):
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        out[rows, :] = torch.nn.functional.softmax(x[rows, :], dim=1)
    return out


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).cuda()


def test_elementwise():
    x = randn(33, 70)
    torch.testing.assert_close(add(x, x), 2 * x + 1)


def test_product():
    x, y = randn(40, 72).half(), randn(72, 24).half()
    torch.testing.assert_close(matmul(x, y), (x.float() @ y.float()).half())


def test_reduction():
    x = randn(9, 300)
    torch.testing.assert_close(softmax(x), x.softmax(1))
