"""What some of RWKV-OPS's Triton ops compute, in plain torch, for `capture --reference`.

The library's own plain forms are written in Keras.
"""

import torch

SANE_CHUNK = 16


def mhc_pre_op_fused(x, h_res_in, h_pre_in, num_iters=20, eps=1e-8):
    mixing = torch.exp(h_res_in - h_res_in.amax((-2, -1), keepdim=True))
    for _ in range(num_iters):
        for dim in (-1, -2):
            mixing = mixing / (mixing.sum(dim, keepdim=True) + eps)
    return (x.float() * h_pre_in.sigmoid()[..., None]).sum(-2).to(x.dtype), mixing


def mhc_post_op(layer_out, x_expanded, h_post_raw, H_res):
    spread = 2 * h_post_raw.sigmoid()[..., None] * layer_out.float()[..., None, :]
    return (H_res @ x_expanded.float() + spread).to(x_expanded.dtype)


def gdn_chunk_l2norm_fwd(x):
    scale = torch.rsqrt(x.float().square().sum(-1) + 1e-6)
    return (x.float() * scale[..., None]).to(x.dtype), scale


def gated_delta_net_recurrent(q, k, v, g, beta, initial_state=None, output_final_state=False):
    q, k = (gdn_chunk_l2norm_fwd(x.float())[0] for x in (q, k))
    state = q.new_zeros(len(q), *q.shape[2:], v.shape[-1])
    state, outs = state if initial_state is None else state + initial_state, []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].float().exp()
        error = v[:, t].float() - (k[:, t, ..., None] * state).sum(-2)
        state = state + k[:, t, ..., None] * (beta[:, t, :, None].float() * error)[..., None, :]
        outs.append((q[:, t, ..., None] * state).sum(-2) * q.shape[-1] ** -0.5)
    return torch.stack(outs, 1).to(v.dtype), state if output_final_state else None


gated_delta_net_recurrent_inference = gated_delta_net_chunk = gated_delta_net_recurrent


def gated_delta_net_recurrent_single_step(q, k, v, g, beta, initial_state, output_final_state):
    tokens = (x[:, None] for x in (q, k, v, g, beta))
    out, state = gated_delta_net_recurrent(*tokens, initial_state, output_final_state)
    return out[:, 0], state


def _in_chunks(size, *tensors):
    return (x.float().unflatten(2, (-1, size)) for x in tensors)


def chunk_local_cumsum(s, chunk_size=64, reverse=False):
    [s] = _in_chunks(chunk_size, s)
    return (s.flip(-1).cumsum(-1).flip(-1) if reverse else s.cumsum(-1)).flatten(2)


def gdn_chunk_fwd_intra(k, g, beta, chunk_size=64):
    keys, g, beta = _in_chunks(chunk_size, k, g, beta)
    decay = (g[..., None] - g[..., None, :]).tril(-1).exp()
    lower = (keys @ keys.mT * decay * beta[..., None]).tril(-1)
    identity = torch.eye(chunk_size, device=k.device).expand_as(lower)
    return torch.linalg.solve_triangular(identity + lower, identity, upper=False).to(k.dtype)


def gdn_chunk_recompute_w_u(k, v, beta, A, g, chunk_size=64):
    keys, values, beta, g = _in_chunks(chunk_size, k, v, beta, g)
    w, u = A.float() @ (keys * (beta * g.exp())[..., None]), A.float() @ (values * beta[..., None])
    return w.flatten(2, 3).to(k.dtype), u.flatten(2, 3).to(v.dtype)


def generalized_delta_rule_sane(r, w, k, v, a, b, tau, mask, initial_state):
    """After each chunk that the mask selects, the state is squashed to within `tau`."""
    dtype, state, outs = r.dtype, initial_state, []
    r, w, k, v, a, b = (x.float()[..., None] for x in (r, w, k, v, a, b))
    for t in range(r.shape[1]):
        decayed = state * torch.exp(-w[:, t].exp()).mT
        state = decayed + state @ a[:, t] @ b[:, t].mT + v[:, t] @ k[:, t].mT
        outs.append((state @ r[:, t])[..., 0])
        if tau is not None and (t + 1) % SANE_CHUNK == 0:
            limit = tau[:, t // SANE_CHUNK, :, None, None].float().clamp(min=1e-6)
            is_set = mask[:, t // SANE_CHUNK, None, None, None] > 0
            state = torch.where(is_set, limit * torch.tanh(state / limit), state)
    return torch.stack(outs, 1).to(dtype), state


def generalized_delta_rule(r, w, k, v, a, b, initial_state):
    return generalized_delta_rule_sane(r, w, k, v, a, b, None, None, initial_state)
