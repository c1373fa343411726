"""What some of xFormers' Triton ops compute, in plain torch, for `capture --reference`."""

import torch


def rms_norm(x, weight, eps=1e-6):
    y = x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (y if weight is None else y * weight).to(x.dtype)


def rms_norm_add(x, y, weight, eps=1e-6):
    return rms_norm(x.add_(y), weight, eps)


def scaled_index_add(input, index, source, scaling=None, alpha=1.0):
    added = source.float() * alpha * (1 if scaling is None else scaling.float())
    return input.copy_(input.float().index_add(0, index, added))


def index_select_cat(sources, indices):
    return torch.cat([one[rows].flatten() for one, rows in zip(sources, indices, strict=True)])


def merge_attentions(attn_split, lse_split):
    weights = lse_split.softmax(0).movedim(-1, 2)[..., None]
    return (weights * attn_split).sum(0).to(attn_split.dtype), lse_split.logsumexp(0)


def tiled_matmul(a, b):
    def tile(row, column):
        return sum(x.float() @ y.float() for x, y in zip(row, column, strict=True)).to(row[0].dtype)

    return [[tile(row, column) for column in zip(*b, strict=True)] for row in a]
