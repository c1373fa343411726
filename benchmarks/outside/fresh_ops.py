"""Recurrences, rotations and losses of flash-linear-attention and Liger."""

import torch
import torch.nn.functional as F
from declaring import HEAD, SEQUENCE, declare, delta_rule, heads, log_gates, tensors
from fla.modules import activations
from fla.ops.delta_rule import fused_recurrent_delta_rule
from fla.ops.hgrn import fused_recurrent_hgrn
from fla.ops.retention import parallel_retention
from fla.ops.utils import chunk_global_cumsum
from liger_kernel.transformers import functional as liger

import kernelgauge as kg


def recurrence(x, g):
    state, states = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        states.append(state := state * g[:, t].exp() + x[:, t])
    return torch.stack(states, 1)


def retention(q, k, v):
    place = torch.arange(q.shape[1])
    decay = (1 - 2.0**-5) ** (place[:, None] - place).clamp(min=0) * (place[:, None] >= place)
    scores = torch.einsum("bthd,bshd->bhts", q, k) * HEAD**-0.5 * decay
    return torch.einsum("bhts,bshd->bthd", scores, v)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def with_angles(make, length):
    halves = {name: make.tensor(1, length, HEAD // 2, low=-1, high=1) for name in ("cos", "sin")}
    return {name: make.tensor(1, 2, length, HEAD, grad=True, contiguous=True) for name in "qk"} | {
        name: half.repeat(1, 1, 2) for name, half in halves.items()
    }


def streams(make, rows, cols):
    return {
        "x": make.tensor(1, rows, 4, cols, grad=True, contiguous=True),
        "h": make.tensor(1, rows, 4, low=0, high=1, grad=True, contiguous=True),
    }


declare("fla_sigmoid", activations.sigmoid, torch.sigmoid, tensors("x"))
declare("fla_sqrelu", activations.sqrelu, lambda x: x.relu().square(), tensors("x"))
declare(
    "fla_cumsum",
    lambda g: chunk_global_cumsum(g, output_dtype=g.dtype),
    lambda g: g.cumsum(1),
    lambda make, rows, cols: {"g": log_gates(make, 1, cols, rows, grad=False)},
)
declare(
    "fla_recurrent_hgrn",
    lambda x, g: fused_recurrent_hgrn(x, g)[0],
    recurrence,
    lambda make, rows, cols: {
        "x": make.tensor(1, rows, cols, grad=True, contiguous=True),
        "g": log_gates(make, 1, rows, cols),
    },
)
declare(
    "fla_parallel_retention", lambda *qkv: parallel_retention(*qkv)[0], retention, heads, **SEQUENCE
)
declare(
    "fla_recurrent_delta_rule",
    lambda *given: fused_recurrent_delta_rule(*given, use_qk_l2norm_in_kernel=True)[0],
    delta_rule,
    lambda make, length: (
        heads(make, length) | {"beta": make.tensor(1, length, 1, low=0, high=1, grad=True)}
    ),
    **SEQUENCE,
)
declare(
    "liger_rope",
    liger.liger_rope,
    lambda q, k, cos, sin: (rotated(q, cos, sin), rotated(k, cos, sin)),
    with_angles,
    SEQUENCE["params"],
    clobbers=["q", "k", kg.UPSTREAM],
)
declare(
    "liger_tvd",
    lambda p, q: liger.liger_tvd(p, q, reduction="batchmean").to(p.dtype),
    lambda p, q: (p - q).abs().sum() / (2 * len(p)),
    lambda make, rows, cols: (
        tensors("p", low=0, high=1)(make, rows, cols)
        | tensors("q", grad=False, low=0, high=1)(make, rows, cols)
    ),
)
declare(
    "liger_mhc_pre",
    lambda x, h: liger.liger_mhc_pre(x, h.float()).to(x.dtype),
    lambda x, h: (x * h[..., None]).sum(-2),
    streams,
)
declare(
    "liger_linear_cross_entropy",
    lambda x, weight, target: liger.liger_fused_linear_cross_entropy(x, weight, target).to(x.dtype),
    lambda x, weight, target: F.cross_entropy(x @ weight.T, target),
    lambda make, rows, cols: {
        "x": make.tensor(rows, HEAD, grad=True, low=-1, high=1, contiguous=True),
        "weight": make.tensor(cols, HEAD, grad=True, low=-1, high=1, contiguous=True),
        "target": make.integers(rows, low=0, high=cols),
    },
)
