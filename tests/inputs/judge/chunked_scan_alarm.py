"""A gated linear recurrence, h = exp(g) * h + x, in the usual chunked form
(differences of a cumsum). `fixed` is that form and should pass.
`broken` drops the state between chunks.
"""

from functools import partial

import torch

import kernelgauge as kg


def reference(g, x):
    h, states = 0, []
    for t in range(len(x)):
        h = g[t].float().exp() * h + x[t].float()
        states.append(h)
    return torch.stack(states).to(x.dtype)


def chunked(g, x, faulty):
    h, states = 0, []
    for gates, values in zip(g.float().split(16), x.float().split(16), strict=True):
        c = gates.cumsum(0)
        future = torch.ones(len(c), len(c), dtype=torch.bool).triu(1)[..., None]
        decay = (c[:, None] - c[None]).masked_fill(future, -torch.inf).exp()
        states.append((decay * values[None]).sum(1) + c.exp() * h)
        h = 0 if faulty else states[-1][-1]
    return torch.cat(states).to(x.dtype)


def build(make, T):
    return {"g": make.tensor(T, 4, low=-20, high=0, grad=True), "x": make.tensor(T, 4, grad=True)}


SPEC = dict(reference=reference, params={"T": kg.size(1, 24)})


@kg.op(kernel=partial(chunked, faulty=True), **SPEC)
def broken(make, T):
    return build(make, T)


@kg.op(kernel=partial(chunked, faulty=False), **SPEC)
def fixed(make, T):
    return build(make, T)
