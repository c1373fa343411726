import torch
from torch import Tensor

from kernelgauge.reference._attention import attention


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
) -> Tensor:
    """Gather each sequence's tokens from the caches [blocks, slots, kv_heads, size], and attend."""
    blocks, slots = key_cache.shape[:2]
    token = torch.arange(block_tables.shape[1] * slots if blocks else 0, device=query.device)
    block = block_tables.long()[:, token // slots]
    absent = (token >= lengths[:, None]) | (block < 0) | (block >= blocks)
    block = block.masked_fill(absent, 0)
    key, value = (
        cache[block, token % slots].masked_fill(absent[..., None, None], 0).transpose(1, 2)
        for cache in (key_cache, value_cache)
    )
    return attention(query[:, :, None], key, value, key_padding_mask=absent, scale=scale)[:, :, 0]
