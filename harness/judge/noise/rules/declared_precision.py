"""`kg.tol(precision=)` lets products and sums take operands of a coarser type."""

from typing import Final

import torch

from kernelgauge.judge.noise.draw import GAIN, Draw, Operand
from kernelgauge.judge.oracle import arithmetic

_TF32_IN_BF16_STEPS: Final = 1 / 4  # three more bits, but truncated and not rounded
_TF32_BIAS: Final = 2.0**-11


def as_declared(draw: Draw, wide: torch.Tensor) -> torch.Tensor:
    if not draw.precision:
        return wide
    if draw.precision != "tf32":
        return draw.store(wide, getattr(torch, draw.precision))
    shrink = 1 - GAIN * _TF32_BIAS * draw.rng.random()
    return draw.round(wide, torch.bfloat16, _TF32_IN_BF16_STEPS) * shrink


def disturb(draw: Draw, operand: Operand, wide: torch.Tensor) -> torch.Tensor:
    applies = draw.precision and (operand.is_factor or operand.name in arithmetic.SUMS)
    return as_declared(draw, wide) if applies else wide
