"""What some of Attention Gym's Triton ops compute, in plain torch, for `capture --reference`."""

import torch
import torch.nn.functional as F
from attn_gym import linear
from attn_gym.sparse.selected_attention import api


def _eager(function):
    """The library's own plain form, which the same function runs when asked."""

    def call(**inputs):
        return function(
            **inputs | {"impl": "reference", **dict.fromkeys({"kernel_options"} & {*inputs})}
        )

    return call


gate_transform = _eager(linear.gate_transform)
recurrent_kda = _eager(linear.recurrent_kda)
recurrent_gdn = _eager(linear.recurrent_gdn)
selected_attention = _eager(api.selected_attention)


def l2norm(x, eps=1e-6):
    wide = x.float()
    return (wide * (wide.square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def mask_inactive_tokens(x, active_mask):
    return x.where(active_mask.view(1, -1, *[1] * (x.dim() - 2)), 0)


def chunk_kda_bwd_daqk(v, do, scale):
    def one_chunk(values, grads):
        products = torch.einsum("bqhd,bkhd->bhqk", grads.float(), values.float()).tril() * scale
        return F.pad(products, (0, 64 - values.shape[1])).transpose(1, 2)

    return torch.cat(list(map(one_chunk, v.split(64, 1), do.split(64, 1))), 1)


def chunk_gla_fwd_o_gk(q, v, g, A, h, scale):
    def one_chunk(queries, values, gates, weights, state):
        earlier = torch.einsum("bqhk,bhkv->bqhv", queries.float() * gates.exp2(), state.float())
        own = weights.float().transpose(1, 2)[..., : values.shape[1]].tril()
        return earlier * scale + torch.einsum("bhqk,bkhv->bqhv", own, values.float())

    chunks = zip(*(one.split(64, 1) for one in (q, v, g, A)), h.unbind(1), strict=True)
    return torch.cat([one_chunk(*chunk) for chunk in chunks], 1).to(v.dtype)


def _decode(packed_qkv, log_decay, raw_beta, cache, slots, scale):
    """`log_decay` is batch by heads by 1 or key channels. A slot below 1 is padding."""
    heads, value_dim, key_dim = cache.shape[1:]
    qk, v = packed_qkv.float().split(
        [packed_qkv.shape[1] - heads * value_dim, heads * value_dim], 1
    )
    qk = l2norm(qk.view(len(qk), 2, -1, key_dim))
    q, k = qk.repeat_interleave(heads // qk.shape[2], 2).unbind(1)
    state = cache[slots.clamp_min(0).long()] * log_decay.exp()[:, :, None]
    surprise = v.view(-1, heads, value_dim) - (state * k[:, :, None]).sum(-1)
    state = state + (surprise * raw_beta[0].float().sigmoid()[..., None])[..., None] * k[:, :, None]
    active = slots > 0
    cache[slots[active].long()] = state[active]
    out = (state * q[:, :, None]).sum(-1) * (scale or key_dim**-0.5)
    return out.where(active[:, None, None], 0)[None].to(packed_qkv.dtype)


def recurrent_kda_decode(
    packed_qkv, raw_gate, raw_beta, A_log, dt_bias, state_cache, state_indices, **options
):
    gate, rate = raw_gate[0].float() + dt_bias, A_log.exp()[:, None]
    if options["gate_transform"] == "bounded":
        log_decay = options["lower_bound"] * (rate * gate).sigmoid()
    else:
        log_decay = -rate * F.softplus(gate)
    return _decode(packed_qkv, log_decay, raw_beta, state_cache, state_indices, None)


def recurrent_gdn_decode(
    packed_qkv, raw_gate, raw_beta, A_log, dt_bias, state_cache, state_indices, scale=None
):
    log_decay = -A_log.exp() * F.softplus(raw_gate[0].float() + dt_bias)
    return _decode(packed_qkv, log_decay[..., None], raw_beta, state_cache, state_indices, scale)
