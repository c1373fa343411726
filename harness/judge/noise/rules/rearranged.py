"""Kernels rearrange formulas, as `exp2(x * log2(e))` for `exp(x)`, which rounds the input."""

import math

import torch

from kernelgauge.judge.noise.draw import Draw, Operand
from kernelgauge.judge.oracle import arithmetic


def disturb(draw: Draw, operand: Operand, wide: torch.Tensor) -> torch.Tensor:
    if operand.name in arithmetic.RELATIVE:
        return wide
    working = torch.promote_types(operand.shadow.dtype, torch.float32)
    return draw.round(wide, working, math.sqrt(arithmetic.terms(operand.name, operand.args)))
