"""Liger's rotary embedding, unmodified: `kernelgauge check examples/liger_rope.py`."""

import torch
from liger_kernel.ops.rope import LigerRopeFunction

import kernelgauge as kg


def liger(q, k, cos, sin):
    return LigerRopeFunction.apply(q, k, cos, sin)


def reference(q, k, cos, sin):
    def rotate(x):
        first, second = x.chunk(2, dim=-1)
        return x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]

    return rotate(q), rotate(k)


@kg.op(
    kernel=liger,
    reference=reference,
    params={
        "batch": kg.size(1, 3),
        "tokens": kg.size(1, 40),
        # Liger compiles anew for each combination of these, so they are lists and not ranges.
        "q_heads": [1, 4, 7],
        "kv_heads": [1, 3],
        "head_size": [2, 64, 80],
        "shared_positions": [True, False],
    },
    clobbers=["q", "k", kg.UPSTREAM],  # rotated in place when their layout allows it
    workloads=[{"batch": 4, "tokens": 4096, "q_heads": 32, "kv_heads": 8, "head_size": 128}],
)
def liger_rope(make, batch, tokens, q_heads, kv_heads, head_size, shared_positions):
    angles = make.tensor(1 if shared_positions else batch, tokens, head_size // 2, low=-4, high=4)
    angles = torch.cat([angles, angles], dim=-1)
    # As in a model, heads are split from a projection and then moved in front of the tokens.
    return {
        "q": make.tensor(batch, tokens, q_heads, head_size, grad=True).transpose(1, 2),
        "k": make.tensor(batch, tokens, kv_heads, head_size, grad=True).transpose(1, 2),
        "cos": angles.cos(),
        "sin": angles.sin(),
    }
