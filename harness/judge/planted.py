"""The errors that are planted in a kernel's output, to show that its comparison can fail."""

from enum import StrEnum
from typing import Final

import torch

from kernelgauge.generate.float4 import FLOAT4, packed
from kernelgauge.judge.numerics import all_finite, as_numbers, distance, rms

_SCALE: Final = 1.1
# A value this far below the reference's own rounding error has cancelled, and stands for zero.
_CANCELLED: Final = 1e-4


class Plant(StrEnum):
    """The values complete the sentence "... would pass"."""

    ZEROS = "zeros"
    UNCHANGED = "no change"  # of a mutated input
    SCALED = "an error of 10%"
    OFF_BY_ONE = "an error of 1 in half of the elements"
    OFFSET = "an error larger than all its values"  # for an output that no other one changes


def plants_for(output: torch.Tensor, before: torch.Tensor | None) -> list[Plant]:
    """`before` is what a mutated input held before the call."""
    is_float = output.is_floating_point() or output.is_complex()
    plants = [Plant.ZEROS, Plant.SCALED if is_float else Plant.OFF_BY_ONE]
    if before is not None and before.shape == output.shape:
        plants.append(Plant.UNCHANGED)
    return plants


def plant_in_numbers(
    plant: Plant, numbers: torch.Tensor, before: torch.Tensor | None = None
) -> torch.Tensor:
    """`numbers` come from `as_numbers`. Only an offset touches those that are not finite."""
    if plant is Plant.OFFSET:
        finite = numbers.nan_to_num(0, 0, 0)
        return finite + 1 + finite.abs().max()
    if plant is Plant.ZEROS:
        planted = torch.zeros_like(numbers)
    elif plant is Plant.SCALED:
        planted = numbers * _SCALE
    elif plant is Plant.UNCHANGED:
        assert before is not None
        planted = as_numbers(before.detach()).to(numbers).reshape(numbers.shape)
    else:  # flipping the lowest bit never leaves the range of the type
        is_chosen = torch.arange(numbers.numel(), device=numbers.device) % 2 == 0
        flipped = numbers + 1 - 2 * numbers.remainder(2)
        planted = torch.where(is_chosen.reshape(numbers.shape), flipped, numbers)
    return torch.where(numbers.isfinite(), planted, numbers)


def plant_in(
    plant: Plant, output: torch.Tensor, before: torch.Tensor | None = None
) -> torch.Tensor:
    """A tensor like `output`, as a kernel with that error would have given it."""
    numbers = plant_in_numbers(plant, as_numbers(output.detach()), before)
    if output.dtype == FLOAT4:
        return packed(numbers)
    if output.is_complex():
        numbers = torch.view_as_complex(numbers.contiguous())
    elif output.is_floating_point():  # an infinity would be rejected for being one
        info = torch.finfo(output.dtype)
        numbers = torch.where(numbers.isfinite(), numbers.clamp(info.min, info.max), numbers)
    return numbers.to(output.dtype)


def is_an_error(
    plant: Plant, own: torch.Tensor, expected: torch.Tensor, before: torch.Tensor | None
) -> bool:
    """Whether it would make a right output wrong, as zeros do not where the output is zero.

    `own` is what the reference gave as it is, and `expected` holds the oracle's numbers.
    """
    numbers = as_numbers(own)
    if not distance(as_numbers(plant_in(plant, own, before)), numbers).any():
        return False
    if numbers.shape != expected.shape:
        return True
    change = distance(plant_in_numbers(plant, expected, before), expected)
    return not all_finite(change) or rms(change) > _CANCELLED * rms(distance(numbers, expected))
