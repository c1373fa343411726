import mylib
import pytest
import references
import torch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cols", [64, 128, 512])
def test_softmax(cols, dtype):
    x = torch.randn(8, cols, device="cuda", dtype=dtype)
    torch.testing.assert_close(mylib.softmax(x), references.softmax(x))


@pytest.mark.parametrize("n", [64, 256])
def test_silu(n):
    x = torch.randn(n, device="cuda")
    torch.testing.assert_close(mylib.silu(x), references.silu(x))
