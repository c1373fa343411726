"""What one call of the kernel or the reference gave."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final

import torch

from kernelgauge.generate.copies import tensors
from kernelgauge.judge.numerics import as_numbers

_MANY_ELEMENTS: Final = 1 << 20


@dataclass
class Outputs:
    """What one call gave, by name: `result[0]`, a mutated input's path, `x.grad`."""

    values: dict[str, Any] = field(default_factory=dict)  # copies; float64 from an oracle
    live: dict[str, Any] = field(default_factory=dict)  # the objects themselves
    result: Any = None  # as it was returned, before `select`
    inputs: dict[str, Any] = field(default_factory=dict)  # as they were passed
    upstream: dict[str, torch.Tensor] = field(default_factory=dict)  # as they were passed
    gradients: set[str] = field(default_factory=set)  # the names that are gradients
    missing: set[str] = field(default_factory=set)  # gradients that were None, and count as zeros
    overflowed: set[str] = field(default_factory=set)  # made after a noisy oracle overflowed
    converted: set[str] = field(default_factory=set)  # numbers and NumPy arrays, kept as tensors
    arrays: set[str] = field(default_factory=set)  # the NumPy arrays among those
    is_differentiable: bool = False  # a gradient could arrive at some output

    def drop_gradients(self) -> None:
        for name in self.gradients:
            del self.values[name], self.live[name]
        self.gradients, self.missing = set(), set()


def is_large(steps: Sequence[Outputs]) -> bool:
    """Whether dozens of such runs would take too much memory to keep."""
    values = (tensor for outputs in steps for tensor in tensors(outputs.values).values())
    return sum(tensor.numel() for tensor in values) > _MANY_ELEMENTS


def numbers_of(
    steps: Sequence[Outputs], step: int, name: str, like: torch.Tensor
) -> torch.Tensor | None:
    """An output of some run, in the shape of the oracle's. None if that run has no such one."""
    values = steps[step - 1].values.get(name)
    numbers = as_numbers(values) if isinstance(values, torch.Tensor) else None
    return (
        numbers.reshape(like.shape)
        if numbers is not None and alike_in_shape(numbers, like)
        else None
    )


def alike_in_shape(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether their elements pair up: the shapes are equal, but for dimensions of size 1."""
    sizes = [[n for n in tensor.shape if n != 1] for tensor in (first, second)]
    return sizes[0] == sizes[1] and first.is_complex() == second.is_complex()
