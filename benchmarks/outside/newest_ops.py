"""The newest group, chosen to try the judge on kernels that it had not been tuned on."""

import torch
import torch.nn.functional as F
from declaring import HEAD, SEQUENCE, declare, heads, log_gates, made, tensors
from fla.modules import activations
from fla.modules.fused_kl_div import fused_kl_div_loss
from fla.modules.fused_linear_cross_entropy import fused_linear_cross_entropy_loss
from fla.ops.gla import chunk_gla
from fla.ops.rebased import parallel_rebased
from fla.ops.simple_gla import fused_recurrent_simple_gla
from fla.ops.utils import softmax_fwd
from liger_kernel.ops.llama4_rope import LigerLlama4RopeFunction
from liger_kernel.ops.rope import LigerStridedRopeFunction
from liger_kernel.transformers import functional as liger
from liger_references import llama4_rope, qwen2vl_mrope, strided_rope

SECTIONS = [4, 6, 6]


def rebased(q, k, v):
    weights = (torch.einsum("bthd,bshd->bhts", q, k).square() / HEAD).tril()
    return torch.einsum("bhts,bshd->bthd", weights / (weights.sum(-1, keepdim=True) + 1e-5), v)


def gla(q, k, v, g):
    state, outputs = q.new_zeros(1, 1, HEAD, HEAD), []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, :, None].exp() + k[:, t, :, :, None] * v[:, t, :, None, :]
        outputs.append((q[:, t, :, :, None] * state).sum(-2))
    return torch.stack(outputs, 1) * HEAD**-0.5


def kl_div(x, teacher, weight, teacher_weight):
    own, target = (x @ weight.T).log_softmax(-1), (teacher @ teacher_weight.T).log_softmax(-1)
    return F.kl_div(own, target, reduction="batchmean", log_target=True)


def bounded(make, *shape, grad=True):
    """As the inputs of a model's last layer are."""
    return make.tensor(*shape, low=-1, high=1, grad=grad, contiguous=True)


def on_copies(kernel):
    """For one that turns q and k, and their gradients, in place."""
    return lambda q, k, *rest: [one * 1 for one in kernel(q.clone(), k.clone(), *rest)]


def queries_and_keys(make, *shape):
    return {name: make.tensor(*shape, HEAD, grad=True, contiguous=True) for name in "qk"}


def tables(make, *shape):
    return {name: bounded(make, *shape, grad=False) for name in ("cos", "sin")}


declare("fla_rebased", parallel_rebased, rebased, heads, **SEQUENCE)
declare(
    "fla_chunk_gla",
    lambda *given: chunk_gla(*given)[0],
    gla,
    lambda make, length: heads(make, length) | {"g": log_gates(make, 1, length, 1, HEAD)},
    **SEQUENCE,
)
declare(
    "fla_recurrent_simple_gla",
    lambda *given: fused_recurrent_simple_gla(*given)[0],
    lambda q, k, v, g: gla(q, k, v, g[..., None]),
    lambda make, length: heads(make, length) | {"g": log_gates(make, 1, length, 1)},
    **SEQUENCE,
)
declare(
    "fla_softmax",
    lambda x: softmax_fwd(x, dtype=x.dtype),
    lambda x: x.softmax(-1),
    tensors("x", grad=False),
)
declare(
    "fla_swiglu_linear",
    activations.swiglu_linear,
    lambda x, y, weight, bias: F.linear(F.silu(x) * y, weight, bias),
    made(x=("rows", "cols"), y=("rows", "cols"), weight=(8, "cols"), bias=(8,)),
    dtypes=["bfloat16"],
)
declare(
    "fla_kl_div",
    lambda *given: fused_kl_div_loss(*given).float(),
    kl_div,
    lambda make, rows, cols: {
        "x": bounded(make, rows, 8),
        "teacher": bounded(make, rows, 8, grad=False),
        "weight": bounded(make, cols, 8),
        "teacher_weight": bounded(make, cols, 8, grad=False),
    },
    result=torch.float32,
)
declare(
    "fla_linear_cross_entropy",
    lambda *given: fused_linear_cross_entropy_loss(*given).float(),
    lambda x, target, weight: F.cross_entropy(x @ weight.T, target),
    lambda make, rows, cols: {
        "x": bounded(make, rows, 8),
        "target": make.integers(rows, low=0, high=cols),
        "weight": bounded(make, cols, 8),
    },
    result=torch.float32,
)
declare(
    "liger_qwen2vl_mrope",
    on_copies(lambda *given: liger.liger_qwen2vl_mrope(*given, SECTIONS)),
    lambda *given: list(qwen2vl_mrope(*given, SECTIONS)),
    lambda make, rows, cols: queries_and_keys(make, 1, rows, cols) | tables(make, 3, 1, cols, HEAD),
)
declare(
    "liger_llama4_rope",
    on_copies(
        lambda q, k, *parts: LigerLlama4RopeFunction.apply(
            q, k, torch.complex(*(one.float() for one in parts))
        )
    ),
    lambda q, k, *parts: list(llama4_rope(q, k, torch.complex(*parts))),
    lambda make, rows, cols: (
        queries_and_keys(make, 1, cols, rows) | tables(make, 1, cols, HEAD // 2)
    ),
)
declare(
    "liger_strided_rope",
    LigerStridedRopeFunction.apply,
    lambda *given: strided_rope(*given, HEAD, 0),
    lambda make, rows, cols: queries_and_keys(make, cols, 1, rows) | tables(make, cols, HEAD // 2),
)
