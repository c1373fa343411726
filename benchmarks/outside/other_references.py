"""What some functions of cut-cross-entropy and xformers compute, for `capture --reference`."""

import torch
import torch.nn.functional as F


def _capped(logits, softcap):
    return logits if softcap is None else (logits / softcap).tanh() * softcap


def indexed_neg_dot_forward_kernel(e, c, inds, softcap):
    return -_capped((e.float() * c[inds].float()).sum(-1), softcap).to(e.dtype)


def cce_lse_forward_kernel(e, c, softcap):
    return _capped(e.float() @ c.float().T, softcap).logsumexp(-1)


def cce_linear_cross_entropy(e, c, targets, ignore_index, softcap, shift):
    e, targets = (e[:, :-1], targets[:, 1:]) if shift else (e, targets)
    logits = _capped(e.float() @ c.float().T, softcap)
    return F.cross_entropy(logits.mT, targets, ignore_index=ignore_index, reduction="none")


def rms_norm(x, weight, eps):
    y = F.rms_norm(x.float(), x.shape[-1:], eps=eps)
    return (y if weight is None else y * weight).to(x.dtype)


def rms_norm_add(x, y, weight, eps):
    return rms_norm(x.add_(y), weight, eps)


def scaled_index_add(input, index, source, scaling, alpha):
    scaled = source.float() if scaling is None else source.float() * scaling
    return input.float().index_add(0, index, scaled, alpha=alpha).to(input.dtype)


def index_select_cat(sources, indices):
    return torch.cat([one[at].flatten() for one, at in zip(sources, indices, strict=True)])
