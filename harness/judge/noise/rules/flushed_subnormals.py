"""A GPU's exponential gives zero where the true value is a float32 subnormal."""

from typing import Final

import torch

from kernelgauge.judge.noise.draw import Draw

_EXPONENTIALS: Final = frozenset({"exp", "exp2", "sigmoid"})
_FLUSHED_BELOW: Final = 4 * torch.finfo(torch.float32).tiny


def flush(draw: Draw, name: str, wide: torch.Tensor) -> torch.Tensor:
    if name in _EXPONENTIALS and draw.rng.random() < 0.5:
        return wide.masked_fill(wide.abs() < _FLUSHED_BELOW, 0)
    return wide
