"""Mamba's selective scan with its eight gradients, through its own binding."""

import torch
import torch.nn.functional as F
from source_packages import BINDINGS, HALF_OPERATORS, source_package
from torch.utils.cpp_extension import load

import kernelgauge as kg

CSRC = source_package("mamba_ssm-2.3.2.post1") / "csrc/selective_scan"

extension = load(
    "selective_scan_cuda",
    [str(CSRC / "selective_scan.cpp"), str(BINDINGS / "selective_scan.cu")],
    extra_include_paths=[str(CSRC)],
    extra_cuda_cflags=[*HALF_OPERATORS, "--expt-extended-lambda", "--use_fast_math"],
)


class Scan(torch.autograd.Function):
    """The package's own Function is in a module that imports its Triton kernels and einops."""

    @staticmethod
    def forward(ctx, *inputs):
        ungated, states, result = extension.fwd(*inputs, True)
        ctx.save_for_backward(*inputs, states, ungated)
        return result

    @staticmethod
    def backward(ctx, upstream):
        *inputs, states, ungated = ctx.saved_tensors
        *gradients, delta_bias, z = extension.bwd(
            *inputs, upstream, states, ungated, None, True, False
        )
        return *gradients, z, delta_bias


def scan(u, delta, A, B, C, D, z, delta_bias):
    x, steps = u.float(), F.softplus(delta.float() + delta_bias[:, None])
    decays = (steps[:, :, None] * A[:, :, None]).exp()
    terms = (steps * x)[:, :, None] * B.float()
    state, states = 0, []
    for decay, term in zip(decays.unbind(-1), terms.unbind(-1), strict=True):
        state = decay * state + term
        states.append(state)
    result = (torch.stack(states, -1) * C.float()).sum(2) + D[:, None] * x
    return (result * F.silu(z.float())).to(u.dtype)


@kg.op(
    kernel=lambda **inputs: Scan.apply(*inputs.values()),
    reference=scan,
    params={
        "batch": kg.size(1, 2),
        "channels": kg.size(1, 4),
        "states": kg.size(1, 8),
        "length": kg.size(1, 128),
    },
    dtypes=["bfloat16"],
    contiguous_upstream=True,
)
def mamba_selective_scan(make, batch, channels, states, length):
    def tensor(*shape, **options):
        return make.tensor(*shape, grad=True, contiguous=True, **options)

    return {
        "u": tensor(batch, channels, length),
        "delta": tensor(batch, channels, length, low=-4, high=4),
        "A": tensor(channels, states, low=-16, high=0, dtype=torch.float32),
        "B": tensor(batch, 1, states, length),
        "C": tensor(batch, 1, states, length),
        "D": tensor(channels, dtype=torch.float32),
        "z": tensor(batch, channels, length),
        "delta_bias": tensor(channels, low=-4, high=4, dtype=torch.float32),
    }
