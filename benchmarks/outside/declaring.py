"""Plain declarations of other libraries' ops: a float32 reference, and no tolerance."""

import torch

import kernelgauge as kg
from kernelgauge.model.tree import map_leaves

ROWS = {"rows": kg.size(1, 24), "cols": kg.size(1, 300)}
HEAD = 32
SEQUENCE = dict(params={"length": kg.size(1, 80)}, dtypes=["bfloat16"])


def declare(name, kernel, formula, builder, params=ROWS, result=None, **options):
    """Declare an op. `kernel` and `formula` take the inputs in order, `formula` in float32.

    The formula's results are cast to `result`, or to the dtype of the first input.
    """

    def reference(**inputs):
        dtype = result or next(iter(inputs.values())).dtype
        wide = (x.float() if x.is_floating_point() else x for x in inputs.values())
        return map_leaves(lambda _, tensor: tensor.to(dtype), formula(*wide))

    return kg.op(
        name=name,
        kernel=lambda **inputs: kernel(*inputs.values()),
        reference=reference,
        params=params,
        **options,
    )(builder)


def tensors(*names, grad=True, **ranges):
    """Return a builder of contiguous matrices. `weight` and `bias` are vectors."""

    def build(make, rows, cols):
        shapes = {name: (cols,) if name in ("weight", "bias") else (rows, cols) for name in names}
        return {
            name: make.tensor(*shape, grad=grad, contiguous=True, **ranges)
            for name, shape in shapes.items()
        }

    return build


def shaped(**shapes):
    """Return a builder of contiguous tensors with gradients. A shape may name the op's params."""

    def build(make, **sizes):
        return {
            name: make.tensor(*(sizes.get(dim, dim) for dim in shape), grad=True, contiguous=True)
            for name, shape in shapes.items()
        }

    return build


def bounded(make, *shape, grad=True):
    """Make a tensor of values from -1 to 1."""
    return make.tensor(*shape, low=-1, high=1, grad=grad, contiguous=True)


def log_gates(make, *shape, grad=True):
    return make.tensor(*shape, low=-5, high=0, grad=grad, contiguous=True)


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
