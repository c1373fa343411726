"""A transformer encoder layer, with the parameters of `torch.nn.TransformerEncoderLayer`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kernelgauge.kernels._attention import LARGEST_HEAD, attention
from kernelgauge.kernels._checks import FLOATS, check_choice, check_tensor
from kernelgauge.kernels._linear import ACTIVATIONS, Activation, linear
from kernelgauge.kernels._norm import layer_norm


def _shapes(hidden: int, intermediate: int) -> dict[str, list[int]]:
    return {
        "self_attn.in_proj_weight": [3 * hidden, hidden],
        "self_attn.in_proj_bias": [3 * hidden],
        "self_attn.out_proj.weight": [hidden, hidden],
        "self_attn.out_proj.bias": [hidden],
        "linear1.weight": [intermediate, hidden],
        "linear1.bias": [intermediate],
        "linear2.weight": [hidden, intermediate],
        "linear2.bias": [hidden],
        "norm1.weight": [hidden],
        "norm1.bias": [hidden],
        "norm2.weight": [hidden],
        "norm2.bias": [hidden],
    }


def _check_options(hidden: int, heads: int, activation: str) -> None:
    if heads < 1 or hidden % heads or not 1 <= hidden // heads <= LARGEST_HEAD:
        raise ValueError(
            f"heads must split the hidden size {hidden} into equal parts "
            f"of 1 to {LARGEST_HEAD}, which {heads} does not"
        )
    check_choice("activation", activation, ACTIVATIONS)


def _check_weights(weights: Mapping[str, Tensor], x: Tensor) -> None:
    missing = [name for name in _shapes(0, 0) if name not in weights]
    if missing:
        raise ValueError(f"weights lacks {', '.join(missing)}")
    check_tensor("weights['linear1.bias']", weights["linear1.bias"], ["intermediate"], beside=x)
    for name, shape in _shapes(x.shape[2], weights["linear1.bias"].shape[0]).items():
        free = name.startswith("norm") or torch.is_autocast_enabled("cuda")
        dtypes = FLOATS if free else [x.dtype]
        check_tensor(f"weights['{name}']", weights[name], shape, dtypes=dtypes, beside=x)


def transformer_layer(
    x: Tensor,
    weights: Mapping[str, Tensor],
    *,
    heads: int,
    key_padding_mask: Tensor | None = None,
    norm_first: bool = False,
    activation: Activation = "gelu",
    eps: float = 1e-5,
) -> Tensor:
    """Self-attention, then a feed-forward block, on `x` [batch, length, hidden]. No dropout.

    `weights` has the names of `TransformerLayer.state_dict()`, and sets the intermediate size.
    `key_padding_mask` [batch, length] is True at padding.
    """
    check_tensor("x", x, ["batch", "length", "hidden"])
    batch, length, hidden = x.shape
    _check_options(hidden, heads, activation)
    _check_weights(weights, x)

    def of(prefix: str) -> tuple[Tensor, Tensor]:
        return weights[f"{prefix}weight"], weights[f"{prefix}bias"]

    def attend(h: Tensor) -> Tensor:
        packed = linear(h, *of("self_attn.in_proj_")).view(batch, length, 3, heads, hidden // heads)
        query, key, value = [part.transpose(1, 2) for part in packed.unbind(2)]
        mixed = attention(query, key, value, key_padding_mask=key_padding_mask)
        return linear(mixed.transpose(1, 2).flatten(2), *of("self_attn.out_proj."))

    def feed_forward(h: Tensor) -> Tensor:
        return linear(linear(h, *of("linear1."), activation=activation), *of("linear2."))

    if norm_first:
        attended = attend(layer_norm(x, *of("norm1."), eps))
        normed, x = layer_norm(attended, *of("norm2."), eps, residual=x)
        return x + feed_forward(normed)
    x, _ = layer_norm(attend(x), *of("norm1."), eps, residual=x)
    return layer_norm(feed_forward(x), *of("norm2."), eps, residual=x)[0]


class _SelfAttention(nn.Module):
    """Parameters only, named and initialised as in `torch.nn.MultiheadAttention`."""

    def __init__(self, hidden: int, **placement: Any) -> None:
        super().__init__()
        self.in_proj_weight = nn.Parameter(torch.empty(3 * hidden, hidden, **placement))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * hidden, **placement))
        self.out_proj = nn.Linear(hidden, hidden, **placement)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.in_proj_weight)
        nn.init.zeros_(self.in_proj_bias)
        nn.init.zeros_(self.out_proj.bias)


class TransformerLayer(nn.Module):
    """`transformer_layer` as a module. `intermediate` defaults to four times `hidden`.

    It loads and saves the state of a `torch.nn.TransformerEncoderLayer`, and matches one that has
    `batch_first=True`, `dropout=0` and the same activation.
    """

    def __init__(
        self,
        hidden: int,
        heads: int,
        intermediate: int | None = None,
        *,
        norm_first: bool = False,
        activation: Activation = "gelu",
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_options(hidden, heads, activation)
        intermediate = 4 * hidden if intermediate is None else intermediate
        if not isinstance(intermediate, int) or intermediate < 1:
            raise ValueError(f"intermediate must be a positive integer, not {intermediate!r}")
        self.heads, self.norm_first, self.activation, self.eps = heads, norm_first, activation, eps
        placement: dict[str, Any] = {"device": device, "dtype": dtype}
        self.self_attn = _SelfAttention(hidden, **placement)
        self.linear1 = nn.Linear(hidden, intermediate, **placement)
        self.linear2 = nn.Linear(intermediate, hidden, **placement)
        self.norm1 = nn.LayerNorm(hidden, eps, **placement)
        self.norm2 = nn.LayerNorm(hidden, eps, **placement)

    def forward(self, x: Tensor, key_padding_mask: Tensor | None = None) -> Tensor:
        # By attribute, since tied, parametrised and sharded weights are not all named parameters.
        weights = {}
        for name in _shapes(0, 0):
            found: Any = self
            for part in name.split("."):
                found = getattr(found, part)
            weights[name] = found
        return transformer_layer(
            x,
            weights,
            heads=self.heads,
            key_padding_mask=key_padding_mask,
            norm_first=self.norm_first,
            activation=self.activation,
            eps=self.eps,
        )

    def extra_repr(self) -> str:
        return f"heads={self.heads}, norm_first={self.norm_first}, activation={self.activation!r}"
