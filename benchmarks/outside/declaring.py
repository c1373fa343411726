"""Plain declarations of other libraries' ops: a float32 reference, and no tolerance."""

import torch

import kernelgauge as kg
from kernelgauge.model.tree import map_leaves

ROWS = {"rows": kg.size(1, 24), "cols": kg.size(1, 300)}
EVEN = {"rows": kg.size(1, 24), "cols": kg.size(2, 300, multiple_of=2)}
HEAD = 32
SEQUENCE = dict(params={"length": kg.size(1, 80)}, dtypes=["bfloat16"])


def declare(name, kernel, formula, builder, params=ROWS, result=None, **options):
    """`kernel` and `formula` take the inputs in order. `formula` gets float32 ones.

    Its results are cast to `result`, or to the type of the first input.
    """

    def reference(**inputs):
        dtype = result or next(iter(inputs.values())).dtype
        wide = (one.float() if one.is_floating_point() else one for one in inputs.values())
        return map_leaves(lambda _, one: one.to(dtype), formula(*wide))

    return kg.op(
        name=name,
        kernel=lambda **inputs: kernel(*inputs.values()),
        reference=reference,
        params=params,
        **options,
    )(builder)


def tensors(*names, grad=True, **ranges):
    """A builder of contiguous matrices, and of a vector for each of `weight` and `bias`."""

    def build(make, rows, cols):
        shapes = {name: (cols,) if name in ("weight", "bias") else (rows, cols) for name in names}
        return {
            name: make.tensor(*shape, grad=grad, contiguous=True, **ranges)
            for name, shape in shapes.items()
        }

    return build


def made(**shapes):
    """A builder of contiguous tensors with gradients. A shape may name `rows` and `cols`."""

    def build(make, **sizes):
        return {
            name: make.tensor(*(sizes.get(one, one) for one in shape), grad=True, contiguous=True)
            for name, shape in shapes.items()
        }

    return build


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def gated(activation):
    return lambda x: activation(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def heads(make, length):
    return {name: make.tensor(1, length, 1, HEAD, grad=True, contiguous=True) for name in "qkv"}


def log_gates(make, *shape, grad=True):
    return make.tensor(*shape, low=-5, high=0, grad=grad, contiguous=True)


def delta_rule(q, k, v, beta):
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    state, outputs = q.new_zeros(1, 1, HEAD, HEAD), []
    for t in range(q.shape[1]):
        key = k[:, t, :, :, None]
        state = state + key * (beta[:, t, :, None] * (v[:, t] - (state * key).sum(-2)))[:, :, None]
        outputs.append((q[:, t, :, :, None] * state).sum(-2) * HEAD**-0.5)
    return torch.stack(outputs, 1)
