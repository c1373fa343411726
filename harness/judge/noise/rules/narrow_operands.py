"""Tensor cores take narrow operands, where the reference may multiply in float32."""

import torch

from kernelgauge.judge.noise.draw import Draw, Operand


def disturb(draw: Draw, operand: Operand, wide: torch.Tensor) -> torch.Tensor:
    if draw.half and operand.is_computed_float32 and operand.is_factor:
        return draw.store(wide, draw.half)
    return wide
