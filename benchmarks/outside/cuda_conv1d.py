"""The public functions of causal-conv1d, through its own binding, custom ops and autograd."""

import importlib
import sys

import torch
import torch.nn.functional as F
from source_packages import BINDINGS, HALF_OPERATORS, source_package
from torch.utils.cpp_extension import load

import kernelgauge as kg

PACKAGE = source_package("causal_conv1d-1.7.0")

sys.modules["causal_conv1d_cuda"] = load(
    "causal_conv1d_cuda",
    [str(PACKAGE / "csrc/causal_conv1d.cpp"), str(BINDINGS / "conv1d.cu")],
    extra_include_paths=[str(PACKAGE / "csrc")],
    extra_cuda_cflags=[*HALF_OPERATORS, "--expt-extended-lambda", "--use_fast_math"],
)
sys.path.append(str(PACKAGE))
package = importlib.import_module("causal_conv1d")


def convolved(history, x, weight, bias, activation):
    """Convolve each channel of `x`, in front of which `history` is put."""
    padded = torch.cat([history, x], -1).float()
    windows = padded.unfold(-1, weight.shape[1], 1)[:, :, -x.shape[-1] :]
    result = (windows * weight.float()[:, None]).sum(-1) + bias.float()[:, None]
    return (F.silu(result) if activation else result).to(x.dtype)


def convolution(x, weight, bias, activation):
    history = x.new_zeros(*x.shape[:2], weight.shape[1] - 1)
    return convolved(history, x, weight, bias, activation)


def continued(x, weight, bias, initial_states, return_final_states, activation):
    final_states = torch.cat([initial_states, x], -1)[:, :, x.shape[-1] :]
    return convolved(initial_states, x, weight, bias, activation), final_states


def update(x, conv_state, weight, bias, activation):
    result = convolved(conv_state, x, weight, bias, activation)
    conv_state.copy_(torch.cat([conv_state, x], -1)[:, :, x.shape[-1] :])
    return result


@kg.op(
    kernel=package.causal_conv1d_fn,
    reference=convolution,
    params={
        "batch": kg.size(1, 2),
        "channels": kg.size(1, 4),
        "length": kg.size(1, 1100),
        "width": [4, 3, 2],
        "activation": ["silu", None],
    },
    dtypes=["bfloat16"],
)
def causal_conv1d(make, batch, channels, length, width, activation):
    return {
        "x": make.tensor(batch, channels, length, grad=True, contiguous=True),
        "weight": make.tensor(channels, width, grad=True),
        "bias": make.tensor(channels, grad=True, contiguous=True),
        "activation": activation,
    }


@kg.op(
    kernel=package.causal_conv1d_fn,
    reference=continued,
    params={
        "batch": kg.size(1, 2),
        "channels": kg.size(8, 72, multiple_of=8),
        "length": kg.size(2, 200),
        "activation": ["silu", None],
    },
    dtypes=["bfloat16"],
)
def causal_conv1d_channels_last(make, batch, channels, length, activation):
    def sequence(length):
        return make.tensor(batch, length, channels, grad=True, contiguous=True).transpose(1, 2)

    return {
        "x": sequence(length),
        "weight": make.tensor(channels, 4, grad=True),
        "bias": make.tensor(channels, grad=True, contiguous=True),
        "initial_states": sequence(3),
        "return_final_states": True,
        "activation": activation,
    }


@kg.op(
    kernel=package.causal_conv1d_update,
    reference=update,
    params={
        "batch": kg.size(1, 3),
        "channels": kg.size(1, 150),
        "length": kg.size(1, 6),
        "width": [4, 3, 2],
        "activation": ["silu", None],
    },
    dtypes=["bfloat16"],
    mutates=["conv_state"],
    steps=2,
)
def causal_conv1d_update(make, batch, channels, length, width, activation):
    return {
        "x": make.tensor(batch, channels, length),
        "conv_state": make.tensor(batch, channels, width),
        "weight": make.tensor(channels, width),
        "bias": make.tensor(channels, contiguous=True),
        "activation": activation,
    }
