"""A mixture of SwiGLU experts, on one GPU or shared out over several."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kernelgauge.kernels._checks import check_rows, check_tensor
from kernelgauge.kernels._experts import Experts
from kernelgauge.kernels._launch import will_differentiate
from kernelgauge.kernels._matmul import autocast
from kernelgauge.kernels._routing import MOST_EXPERTS, Route, sort_pairs


def _summed(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _ToRanks(torch.autograd.Function):
    """Every rank uses its copy of a tensor, so the gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _summed(gradient, ctx.group), None


class _FromRanks(torch.autograd.Function):
    """The sum of the ranks' parts. Each rank is then given the same gradient."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        return _summed(part, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None


def _first_expert(
    held: int, experts: int, first_expert: int | None, group: dist.ProcessGroup | None
) -> int:
    if first_expert is not None:
        if not 0 <= first_expert <= experts - held:
            raise ValueError(
                f"first_expert must leave room for {held} of {experts} experts, not {first_expert}"
            )
        return first_expert
    ranks = 1 if group is None else dist.get_world_size(group)
    if held * ranks != experts:
        raise ValueError(
            f"gate_up holds {held} experts on each of {ranks} ranks, but router_logits has "
            f"{experts}; to compute a part, pass first_expert"
        )
    return 0 if group is None else held * dist.get_rank(group)


def moe(
    x: Tensor,
    router_logits: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    top_k: int,
    normalize: bool = True,
    first_expert: int | None = None,
    group: dist.ProcessGroup | None = None,
    fused: bool = True,
) -> Tensor:
    """Send each token of `x` [..., hidden] to its `top_k` experts, and sum their gated results.

    `router_logits` [..., experts] picks them, the lowest index winning a tie. The gates are the
    softmax over those chosen, or over all if not `normalize`. `gate_up` is
    [held, 2 * intermediate, hidden], gate rows first, and `down` is [held, hidden, intermediate].

    With `first_expert`, the weights are those of the experts from there on, and the result is their
    part. With `group`, every rank passes the same tokens and its own experts, and gets the whole.
    `fused` gathers the tokens and applies SwiGLU inside the first matrix product.
    """
    x, gate_up, down = autocast(x, gate_up, down)
    check_rows("x", x)
    *leading, hidden = x.shape
    check_tensor("router_logits", router_logits, [*leading, "experts"], beside=x)
    check_tensor("down", down, ["held", hidden, "intermediate"], dtypes=[x.dtype], beside=x)
    (held, _, intermediate), experts = down.shape, router_logits.shape[-1]
    check_tensor("gate_up", gate_up, [held, 2 * intermediate, hidden], dtypes=[x.dtype], beside=x)
    if held == 0:
        raise ValueError("gate_up must hold at least one expert")
    if experts > MOST_EXPERTS:
        raise ValueError(f"router_logits may have up to {MOST_EXPERTS} experts, not {experts}")
    if not 1 <= top_k <= experts:
        raise ValueError(f"top_k must be from 1 to the {experts} experts, not {top_k}")
    first = _first_expert(held, experts, first_expert, group)

    count = math.prod(leading)
    tokens = x.reshape(count, hidden)
    gates, choices = Route.apply(router_logits.reshape(count, experts), top_k, normalize)
    if group is not None:
        tokens, gates = _ToRanks.apply(tokens, group), _ToRanks.apply(gates, group)
    inputs = tokens, gates, gate_up, down
    plan = sort_pairs(choices, first, held)
    out = Experts.apply(*inputs, *plan, fused, will_differentiate(*inputs))
    return (out if group is None else _FromRanks.apply(out, group)).view(x.shape)
