"""What two of vLLM's Triton ops compute, in plain torch, for `capture --reference`."""

import torch.nn.functional as F


def linear_decode_forward_triton(q, k, v, kv_caches, slope_rate, slot_idx):
    decayed = kv_caches[slot_idx].float() * (-slope_rate.float()).exp()[:, None, None]
    state = decayed + k.float().mT * v.float()
    kv_caches[slot_idx] = state.to(kv_caches.dtype)
    return (q.float() @ state).flatten(1).to(q.dtype)


def context_attention_fwd(q, k, v, o, b_start_loc, b_seq_len, max_input_len, is_causal=True):
    for start, length in zip(b_start_loc.tolist(), b_seq_len.tolist(), strict=True):
        parts = (x[start : start + length].transpose(0, 1).float() for x in (q, k, v))
        attended = F.scaled_dot_product_attention(*parts, is_causal=is_causal, enable_gqa=True)
        o[start : start + length] = attended.transpose(0, 1)
