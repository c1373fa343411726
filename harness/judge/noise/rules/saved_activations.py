"""Activations are saved for backward in the case's dtype. Statistics, such as a mean, are not."""

import torch

from kernelgauge.judge.noise.draw import Draw, Operand


def disturb(draw: Draw, operand: Operand, wide: torch.Tensor) -> torch.Tensor:
    saved = operand.in_backward and operand.shadow.forward and not operand.shadow.statistic
    if draw.half and saved and operand.is_computed_float32 and not operand.is_factor:
        return draw.round(wide, draw.half)
    return wide
