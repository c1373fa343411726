"""Gated linear attention from the fla-core package, beside its own recurrent reference.
The kernel is right, so all three ops must pass with no tolerance, however the reference is spelled.
"""

import torch
from fla.ops.gla import chunk_gla
from fla.ops.gla.naive import naive_recurrent_gla

import kernelgauge as kg


def inputs(make, length, grad):
    shape = (1, length, 1, 32)
    plain = {name: make.tensor(*shape, grad=grad) for name in "qkv"}
    return plain | {"g": make.tensor(*shape, low=-5, high=0, grad=grad)}


def final_state(outer):
    def reference(q, k, v, g):
        state = 0
        for t in range(q.shape[1]):
            update = outer(k[:, t].float()[..., None], v[:, t].float()[..., None, :])
            state = state * g[:, t].float().exp()[..., None] + update
        return state

    return reference


for outer in (torch.mul, torch.matmul):
    kg.op(
        name=f"state_by_{outer.__name__}",
        kernel=lambda q, k, v, g: chunk_gla(q, k, v, g, output_final_state=True)[1],
        reference=final_state(outer),
        params={"length": kg.size(1, 80)},
        dtypes=["bfloat16"],
    )(lambda make, length: inputs(make, length, grad=False))


@kg.op(
    kernel=lambda q, k, v, g: chunk_gla(q, k, v, g)[0],
    reference=lambda q, k, v, g: naive_recurrent_gla(q, k, v, g)[0],
    params={"length": kg.size(1, 80)},
    dtypes=["bfloat16"],
)
def output(make, length):
    return inputs(make, length, grad=True)
