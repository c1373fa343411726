from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import kernelgauge as kg
from kernelgauge import kernels, reference
from kernelgauge.suites._baselines import baselines
from kernelgauge.suites._promises import ALWAYS

# How a cache's blocks, slots, heads and lanes lie in memory, outermost first.
ORDERS = {"slots first": (0, 1, 2, 3), "heads first": (0, 2, 1, 3), "blocks last": (1, 3, 2, 0)}


def torch_paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_tables: Tensor, lengths: Tensor,
    scale: float | None,
) -> Tensor:  # fmt: skip
    """Gather the blocks, and let a group's heads be the queries of its key head."""
    blocks = block_tables.clamp(min=0)
    key, value = (cache[blocks].flatten(1, 2).transpose(1, 2) for cache in (key_cache, value_cache))
    seen = torch.arange(key.shape[2], device=query.device) < lengths[:, None, None, None]
    grouped = query.unflatten(1, (key.shape[1], -1))
    return F.scaled_dot_product_attention(grouped, key, value, seen, scale=scale).flatten(1, 2)


def model(
    batch: int, heads: int, kv_heads: int, tokens: int, size: int, **rest: Any
) -> dict[str, Any]:
    sizes = {"batch": batch, "kv_heads": kv_heads, "group": heads // kv_heads, "size": size}
    return {**sizes, "tokens": tokens, "filled": "full", **rest}


@kg.op(
    kernel=kernels.paged_attention,
    reference=reference.paged_attention,
    params={
        "batch": kg.size(0, 4),
        "kv_heads": kg.size(1, 3),
        "group": kg.size(1, 5),
        "tokens": kg.size(0, 600),
        "size": kg.size(1, 128),
        "slots": [16, 1, 24],
        "spare": kg.size(0, 3),
        "filled": ["ragged", "full", "holes", "overlong"],
        "order": list(ORDERS),
        "scale": [None, 1.0],
    },
    cases=[
        # More heads in a group than a program takes, at the largest head size and a small one.
        model(2, 40, 2, 70, 256, filled="ragged"),
        model(1, 71, 1, 300, 16, dtype="bfloat16"),
        # Every share is used, and then shares grow.
        model(1, 2, 1, 16384, 8, slots=256, dtype="float32"),
        model(1, 2, 1, 16385, 8, slots=256, dtype="float32"),
    ],
    workloads=[
        model(64, 32, 8, 4096, 128, dtype="bfloat16"),  # Llama 3 8B
        model(1, 64, 8, 131072, 128, dtype="bfloat16"),  # Llama 3.1 70B at its longest context
        model(128, 16, 8, 2048, 256, filled="ragged", dtype="bfloat16"),  # Gemma 2 9B
    ],
    dry_runs=[
        model(2, 8, 8, 1000, 128, spare=2**18, dtype="bfloat16"),
        model(2, 8, 8, 1000, 128, spare=2**18, order="blocks last", dtype="bfloat16"),
        model(2, 8, 8, 1000, 128, spare=2**22, order="blocks last", dtype="bfloat16"),
        model(4100, 64, 8, 16384, 128, slots=256, dtype="bfloat16"),
    ],
    guarantees=[*ALWAYS, "cuda_graph", kg.batch_invariant("query", "block_tables", "lengths")],
    baselines=baselines(torch_paged_attention),
)
def paged_attention(
    make: kg.Make, batch: int, kv_heads: int, group: int, tokens: int, size: int, slots: int,
    spare: int, filled: str, order: str, scale: float | None,
) -> dict[str, Any]:  # fmt: skip
    width = -(-tokens // slots)
    blocks = batch * width + spare
    least = 0 if filled == "ragged" else tokens
    lengths = make.integers(batch, low=least, high=tokens + 1, dtype=torch.int32)
    tables = make.block_table(lengths, slots, blocks, width)
    if filled == "ragged":
        # Entries beyond a sequence's end may be stale ones that name real blocks.
        tables = tables.clamp(min=0)
    elif filled == "holes":
        fate = make.integers(batch, width, low=0, high=4)
        tables = tables.long().masked_fill(fate == 0, -1).masked_fill(fate == 1, blocks)
    elif filled == "overlong":
        lengths = make.integers(batch, low=-tokens - 1, high=2 * tokens + 2)
    shape, dims = (blocks, slots, kv_heads, size), ORDERS[order]
    key_cache, value_cache = (
        make.tensor(*(shape[dim] for dim in dims)).movedim((0, 1, 2, 3), dims) for _ in range(2)
    )
    return {
        "query": make.tensor(batch, kv_heads * group, size),
        "key_cache": key_cache,
        "value_cache": value_cache,
        "block_tables": tables,
        "lengths": lengths,
        "scale": scale,
    }
