"""The random errors of one noisy run, and what a rule is told of the value that it disturbs."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

import torch

from kernelgauge.judge.oracle import arithmetic
from kernelgauge.judge.oracle.shadows import Shadow

GAIN: Final = 4.0
"""Errors are made this much too large, so that a near tie flips here if it can flip anywhere."""

HALVES: Final = (torch.float16, torch.bfloat16)
_FLOAT64_IN_FLOAT32_STEPS: Final = 2.0**-28


@dataclass(frozen=True)
class Operand:
    """One float tensor among an operator's arguments."""

    name: str  # of the operator
    args: Sequence[Any]
    tensor: torch.Tensor
    shadow: Shadow
    in_backward: bool

    @property
    def is_factor(self) -> bool:
        factors = self.name in arithmetic.PRODUCTS and arithmetic.operands(self.name, self.args)
        return any(self.tensor is factor for factor in factors or ())

    @property
    def is_computed_float32(self) -> bool:
        return self.shadow.computed and self.shadow.dtype == torch.float32


class Draw:
    def __init__(
        self,
        seed: int,
        dtype: torch.dtype,
        precision: str | None,
        *,
        true_size: bool,
        spares_lossless: bool = False,
    ) -> None:
        """`dtype` is the case's; `precision` is what the declaration allows for products.

        With `true_size`, what is stored in a half is rounded without the gain. With
        `spares_lossless`, the rule of `lossless_operations` applies.
        """
        self.rng = random.Random(seed)
        self.dtype, self.precision = dtype, precision
        self.spares_lossless = spares_lossless
        self.half = dtype if dtype in HALVES else None
        self.overflowed = False  # a value that is stored in float16 left its range
        self.scalar_errors: dict[float, float] = {}
        self._stored_at = 1 / GAIN if true_size else 1.0

    def round(self, wide: torch.Tensor, dtype: torch.dtype, times: float = 1.0) -> torch.Tensor:
        """Round on a grid that is stretched at random.

        Equal values get equal errors, as under real rounding: ties stay ties, and the errors of
        a constant input add up.
        """
        if wide.is_complex():
            parts = torch.view_as_real(wide.resolve_conj())
            return torch.view_as_complex(self.round(parts, dtype, times).contiguous())
        if dtype == torch.float64:
            dtype, times = torch.float32, times * _FLOAT64_IN_FLOAT32_STEPS
        stretch = self.rng.uniform(0.5, 1.0)
        error = (wide * stretch).to(dtype).to(torch.float64).sub_(wide, alpha=stretch)
        return torch.add(wide, error.nan_to_num_(0, 0, 0), alpha=GAIN * times / stretch)

    def store(self, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        wide = self.round(wide, dtype, self._stored_at if dtype in HALVES else 1.0)
        if dtype == torch.float16 and wide.numel() and not wide.is_complex():
            largest = wide.nan_to_num(0, 0, 0).abs_().max()
            self.overflowed |= bool(largest > torch.finfo(dtype).max)
        return wide

    def uniform(self, like: torch.Tensor, shape: Sequence[int], reach: float) -> torch.Tensor:
        generator = torch.Generator().manual_seed(self.rng.getrandbits(62))
        drawn = torch.rand(tuple(shape), generator=generator).to(like.device, torch.float64)
        return drawn.sub_(0.5).mul_(2 * reach)
