from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from kernelgauge.reference._attention import attention
from kernelgauge.reference._linear import linear


def transformer_layer(
    x: Tensor,
    weights: Mapping[str, Tensor],
    *,
    heads: int,
    key_padding_mask: Tensor | None = None,
    norm_first: bool = False,
    activation: str = "gelu",
    eps: float = 1e-5,
) -> Tensor:
    """An encoder layer on [batch, length, hidden], with the weights of torch's own."""

    def of(prefix: str) -> tuple[Tensor, Tensor]:
        return weights[f"{prefix}weight"], weights[f"{prefix}bias"]

    def norm(h: Tensor, prefix: str) -> Tensor:
        return F.layer_norm(h, h.shape[-1:], *of(prefix), eps)

    def attend(h: Tensor) -> Tensor:
        parts = linear(h, *of("self_attn.in_proj_")).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
        mixed = attention(query, key, value, key_padding_mask=key_padding_mask)
        return linear(mixed.transpose(1, 2).flatten(2), *of("self_attn.out_proj."))

    def feed_forward(h: Tensor) -> Tensor:
        return linear(linear(h, *of("linear1."), activation=activation), *of("linear2."))

    if norm_first:
        x = x + attend(norm(x, "norm1."))
        return x + feed_forward(norm(x, "norm2."))
    x = norm(x + attend(x), "norm1.")
    return norm(x + feed_forward(x), "norm2.")
