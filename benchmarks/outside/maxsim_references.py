"""References for `capture` that late-interaction-kernels does not ship in this form."""

import torch
from late_interaction_kernels.reference import maxsim_reference


def maxsim_pairs(Q, D):
    return torch.einsum("bqc,bdc->bqd", Q.float(), D.float()).max(-1).values.sum(-1)


def maxsim_inference_fp8(Q, D, scale_Q, scale_D):
    return maxsim_reference(Q.float() * scale_Q[..., None], D.float() * scale_D[..., None])
