import torch
from torch import Tensor


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Attention over [batch, heads, length, size]. A query that sees no key gives zeros."""
    (_, heads, queries, size), keys = query.shape, key.shape[2]
    key, value = (part.repeat_interleave(heads // part.shape[1], 1) for part in (key, value))
    unseen = torch.zeros(queries, keys, dtype=torch.bool, device=query.device)
    if causal:
        unseen = (~unseen).triu(keys - queries + 1)
    if key_padding_mask is not None:
        unseen = unseen | key_padding_mask[:, None, None, :]
    blind = unseen.all(-1, keepdim=True)

    scores = query.float() @ key.float().mT * (size**-0.5 if scale is None else scale)
    weights = scores.masked_fill(unseen & ~blind, -torch.inf).softmax(-1).masked_fill(blind, 0)
    return weights.to(value.dtype) @ value
