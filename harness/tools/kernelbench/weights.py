"""A problem's model, with weights that no solution can get right by ignoring them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

import torch
from torch import nn

_SPREAD: Final = 0.2  # of the noise, as a share of the weight's largest value
_MOST_DEVIATIONS: Final = 3.0  # so that a positive constant stays positive
_STATISTICS: Final = ("running_mean", "running_var")


@dataclass(frozen=True)
class Weight:
    name: str
    initial: torch.Tensor  # as `__init__` left it
    value: torch.Tensor  # as the model has it now
    is_random: bool  # it depends on the seed


def _state(model: nn.Module) -> dict[str, torch.Tensor]:
    state = [*model.named_parameters(), *model.named_buffers()]
    return {
        name: tensor
        for name, tensor in state
        if tensor.is_floating_point() and not nn.parameter.is_lazy(tensor) and tensor.numel()
    }


def _is_learned(model: nn.Module, name: str, tensor: torch.Tensor) -> bool:
    """Whether training sets it and the model reads it. Other constants belong to the formula."""
    owner, _, last = name.rpartition(".")
    is_statistic = last in _STATISTICS and not model.get_submodule(owner).training
    return tensor.requires_grad or is_statistic


def with_weights(build: Callable[[int], nn.Module], seed: int) -> tuple[nn.Module, list[Weight]]:
    """Build the model from a seed, and add noise to weights that are the same for every seed."""
    model, others = build(seed), _state(build(seed + 1))
    weights = []
    for name, tensor in _state(model).items():
        initial = tensor.detach().clone()
        is_random = not torch.equal(initial, others.get(name, initial))
        if not is_random:
            if not _is_learned(model, name, tensor):
                continue
            noise = torch.randn_like(initial).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
            size = float(initial.nan_to_num(0, 0, 0).abs().max()) or 1.0
            tensor.detach().add_(noise, alpha=_SPREAD * size)
        weights.append(Weight(name, initial, tensor.detach(), is_random))
    return model, weights
