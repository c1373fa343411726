from typing import Any

import torch.nn.functional as F
from torch import Tensor

import kernelgauge as kg
from kernelgauge import kernels, reference
from kernelgauge.suites._baselines import baselines
from kernelgauge.suites._padding import KINDS, padding_mask
from kernelgauge.suites._promises import IN_A_MODEL


def torch_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    key_padding_mask: Tensor | None,
    scale: float | None,
) -> Tensor:
    mask = None if key_padding_mask is None else ~key_padding_mask[:, None, None, :]
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped
    )


def model(
    batch: int, heads: int, kv_heads: int, tokens: int, size: int, **rest: Any
) -> dict[str, Any]:
    sizes = {"batch": batch, "kv_heads": kv_heads, "group": heads // kv_heads, "size": size}
    return {**sizes, "queries": tokens, "keys": tokens, **rest}


@kg.op(
    kernel=kernels.attention,
    reference=reference.attention,
    params={
        "batch": kg.size(0, 2),
        "kv_heads": kg.size(1, 2),
        "group": kg.size(1, 3),
        "queries": kg.size(0, 270),
        "keys": kg.size(0, 270),
        "size": kg.size(1, 128),
        "causal": [False, True],
        "padding": KINDS,
        "scale": [None, 1.0],
    },
    cases=[
        model(1, 2, 1, 300, 80, causal=True, padding="none", scale=None),
        model(2, 1, 1, 140, 96, causal=False, padding="trailing", scale=None),
        # The first query sees all of a tile of keys but its last.
        model(1, 1, 1, 130, 8, keys=256, causal=True, padding="none", dtype="float32"),
        # One key beyond the first stretch that is scanned for padding.
        model(4, 1, 1, 1, 8, keys=1025, padding="scattered", dtype="float32"),
    ],
    workloads=[
        model(2, 32, 8, 8192, 128, causal=True, dtype="bfloat16"),  # Llama 3 8B
        model(2, 24, 24, 8192, 128, dtype="bfloat16"),  # FLUX.1's heads
        model(64, 16, 16, 512, 64, padding="trailing", dtype="float16"),  # BERT large
    ],
    dry_runs=[
        model(1, 1, 1, 1, 128, keys=2**24 + 200, dtype="bfloat16"),
        model(1, 2, 1, 1, 128, queries=2**24 + 200, dtype="bfloat16"),
        model(1, 33, 1, 1, 128, queries=2**19, dtype="bfloat16"),
        model(2**19 + 1, 1, 1, 4096, 16, dtype="bfloat16"),
    ],
    guarantees=IN_A_MODEL,
    baselines=baselines(torch_attention),
)
def attention(
    make: kg.Make, batch: int, kv_heads: int, group: int, queries: int, keys: int, size: int,
    padding: str, **options: Any,
) -> dict[str, Any]:  # fmt: skip
    return {
        "query": make.tensor(batch, kv_heads * group, queries, size, grad=True),
        "key": make.tensor(batch, kv_heads, keys, size, grad=True),
        "value": make.tensor(batch, kv_heads, keys, size, grad=True),
        "key_padding_mask": padding_mask(make, padding, batch, keys),
        **options,
    }
