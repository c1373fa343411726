import torch.nn.functional as F
from torch import Tensor


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """`activation(x @ weight.T + bias)`."""
    z = F.linear(x, weight, bias)
    if activation is None:
        return z
    return F.gelu(z, approximate="tanh" if activation == "gelu_tanh" else "none")
