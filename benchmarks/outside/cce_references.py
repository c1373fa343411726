"""What some functions of cut-cross-entropy compute, for `capture --reference`."""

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
