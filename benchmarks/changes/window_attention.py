"""SGLang's causal attention in a sliding window, over one prompt with no cached prefix."""

import torch
from stand_ins import load

import kernelgauge as kg

OPS = "sglang.kernels.ops.attention"
attention = load(f"{OPS}.extend_attention", f"{OPS}.decode_attention", f"{OPS}.score_mod")
HEAD = 256


def kernel(q, k, v, bounds, prefix_bounds, prefix_slots, window):
    out = torch.empty_like(q)
    attention.extend_attention_fwd(
        *(q, k, v, out, k, v, bounds, prefix_bounds, prefix_slots),
        custom_mask=None,
        is_causal=True,
        mask_indptr=None,
        max_len_extend=len(q),
        k_scale=1.0,
        v_scale=1.0,
        sliding_window_size=window,
    )
    return out


def reference(q, k, v, window, **bounds):
    k, v = (x.float().repeat_interleave(2, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * HEAD**-0.5
    visible = torch.ones_like(scores[0], dtype=torch.bool).tril().triu(-window)
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v).to(q.dtype)


@kg.op(
    kernel=kernel,
    reference=reference,
    params={"tokens": kg.size(1, 140), "key_heads": kg.size(1, 2), "window": [32, 1024]},
    dtypes=["bfloat16"],
    workloads=[{"tokens": 8192, "key_heads": 8, "window": 1024}],
    headroom=1,
    gpus=["h100"],
)
def window_attention(make, tokens, key_heads, window):
    values = dict(low=-2, high=2, contiguous=True)
    return {
        "q": make.tensor(tokens, 2 * key_heads, HEAD, **values),
        "k": make.tensor(tokens, key_heads, HEAD, **values),
        "v": make.tensor(tokens, key_heads, HEAD, **values),
        "bounds": torch.tensor([0, tokens], dtype=torch.int32),
        "prefix_bounds": torch.tensor([0, 0], dtype=torch.int32),
        "prefix_slots": torch.tensor([0]),
        "window": window,
    }
