"""The oracle with rounding errors of the size that a correct implementation may make.

How far such runs stray from the oracle is how much this very input amplifies rounding.
docs/judging.md gives the reason for each source of noise.
"""

import math
import random
from collections.abc import Sequence
from typing import Any, Final

import numpy as np
import torch

from kernelgauge.dispatch.operators import Operator
from kernelgauge.judge import arithmetic
from kernelgauge.judge.attention import follow_elementwise, follow_product
from kernelgauge.judge.fused import in_parts
from kernelgauge.judge.oracle import Oracle, flatten, has_shadow

GAIN: Final = 4.0
"""Errors are made this much too large, so that a near tie flips here if it can flip anywhere."""

# Adding one constant again and again rounds the same way each time, so a sum's error grows with
# its length and not with the root of it. No kernel chains more additions than this in one register.
_LONGEST_CHAIN: Final = 4096
_CHAIN_ERROR: Final = 1 / 16  # roundings per term; eight standard deviations cover the worst drift

_TF32_IN_BF16_STEPS: Final = 1 / 4  # three more bits, but truncated and not rounded
_TF32_BIAS: Final = 2.0**-11
_FLOAT64_IN_FLOAT32_STEPS: Final = 2.0**-28
_FLOAT32: Final = torch.finfo(torch.float32)
_FLUSHED_BELOW: Final = 4 * _FLOAT32.tiny
_RECOMPUTED_ULPS: Final = 2.0  # by which a score, or its row's log-sum-exp, differs the second time
_OVERFLOWING_EXPONENT: Final = 8.0  # near enough to log(65504)
_HALVES: Final = (torch.float16, torch.bfloat16)


class _Nudged(float):
    """A Python float with a rounding error. To `==` and as a key it is still the one it was."""

    exact: float

    def __eq__(self, other: object) -> bool:
        return self.exact == getattr(other, "exact", other)

    def __ne__(self, other: object) -> bool:
        return self.exact != getattr(other, "exact", other)

    def __hash__(self) -> int:
        return hash(self.exact)


class NoisyOracle(Oracle):
    audits = False

    def __init__(
        self, seed: int, dtype: torch.dtype, precision: str | None, *, true_size: bool = False
    ) -> None:
        """`dtype` is the case's; `precision` is what the declaration allows for products."""
        super().__init__()
        self.overflowed = False  # a value that is stored in float16 left its range
        self._rng = random.Random(seed)
        self._storage = dtype if dtype in _HALVES else None
        self._precision = precision
        self._stored_at = 1 / GAIN if true_size else 1.0
        self._takes_float32 = dtype != torch.float64
        self._scalar_errors: dict[float, float] = {}

    def _round(self, wide: torch.Tensor, dtype: torch.dtype, times: float = 1.0) -> torch.Tensor:
        """Round on a grid that is stretched at random.

        Equal values get equal errors, as under real rounding: ties stay ties, and the errors of
        a constant input add up.
        """
        if wide.is_complex():
            parts = torch.view_as_real(wide.resolve_conj())
            return torch.view_as_complex(self._round(parts, dtype, times).contiguous())
        if dtype == torch.float64:
            dtype, times = torch.float32, times * _FLOAT64_IN_FLOAT32_STEPS
        stretch = self._rng.uniform(0.5, 1.0)
        error = (wide * stretch).to(dtype).to(torch.float64).sub_(wide, alpha=stretch)
        return torch.add(wide, error.nan_to_num_(0, 0, 0), alpha=GAIN * times / stretch)

    def _store(self, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        wide = self._round(wide, dtype, self._stored_at if dtype in _HALVES else 1.0)
        if dtype == torch.float16 and wide.numel() and not wide.is_complex():
            largest = wide.nan_to_num(0, 0, 0).abs_().max()
            self.overflowed |= bool(largest > torch.finfo(dtype).max)
        return wide

    def disturb_argument(self, value: Any) -> Any:
        """A kernel gets Python floats as float32, so its `1 - beta` is off by hundreds of ulps."""
        if type(value) is not float or not self._rounds(value):
            return value
        nudged = _Nudged(value * (1 + self._scalar_error(value)))
        nudged.exact = value
        return nudged

    def disturb_scalar(self, value: float) -> float:
        """Likewise where `beta` is a constant of the reference's, and no input.

        Python's `1 - beta` is known by being small, yet a multiple of float64's spacing below 1.
        """
        complement = 0 < value < 0.25 and (value * 2.0**53).is_integer() and self._rounds(value)
        return value + self._scalar_error(value) / 2 if complement else value

    def _scalar_error(self, value: float) -> float:
        """The same in every step, as a rounded constant's is, and another for each constant."""
        drawn = GAIN * _FLOAT32.eps * self._rng.uniform(0.2, 0.4) * self._rng.choice([-1, 1])
        return self._scalar_errors.setdefault(float(value), drawn)

    def _rounds(self, value: float) -> bool:
        in_range = self._takes_float32 and abs(value) < _FLOAT32.max
        return in_range and float(np.float32(value)) != float(value)

    def disturb_input(
        self, op: Operator, args: Sequence[Any], tensor: torch.Tensor, wide: torch.Tensor
    ) -> torch.Tensor:
        if arithmetic.is_exact(op.name, args):
            return wide
        shadow = self.shadow(tensor)
        # What the reference keeps in float32, a kernel may hold in the case's dtype in two places.
        storable = self._storage if shadow.computed and shadow.dtype == torch.float32 else None
        is_factor = op.name in arithmetic.PRODUCTS and any(
            tensor is factor for factor in arithmetic.operands(op.name, args)
        )
        trail = shadow.trail
        if self.in_backward and shadow.forward and trail.scores:
            wide = self._recomputed(wide, trail.scores)
        if is_factor and trail.drift is not None and len(trail.drift) == len(shadow.memory):
            wide = wide + trail.drift.as_strided(wide.shape, wide.stride(), tensor.storage_offset())
        if is_factor and storable:
            wide = self._store(wide, storable)  # tensor cores take narrow operands
        elif storable and self.in_backward and shadow.forward and not shadow.statistic:
            wide = self._round(wide, storable)  # activations are saved narrow
        if self._precision and (is_factor or op.name in arithmetic.SUMS):
            wide = self._as_declared(wide)
        if op.name in arithmetic.RELATIVE:
            return wide
        working = torch.float64 if shadow.dtype == torch.float64 else torch.float32
        if op.name == "sub" and tensor is args[0] and self._is_statistic(args[1]):
            # A constant row less its mean is pure rounding error. If every element had the same
            # error here, the reference's backward would cancel it, while a kernel's closed form
            # would not. So each element gets its own.
            return wide * self._uniform(wide, wide.shape, GAIN * torch.finfo(working).eps).add_(1)
        return self._round(wide, working, math.sqrt(arithmetic.terms(op.name, args)))

    def _is_statistic(self, value: Any) -> bool:
        return (
            isinstance(value, torch.Tensor) and has_shadow(value) and self.shadow(value).statistic
        )

    def _uniform(self, like: torch.Tensor, shape: Sequence[int], reach: float) -> torch.Tensor:
        generator = torch.Generator().manual_seed(self._rng.getrandbits(62))
        drawn = torch.rand(tuple(shape), generator=generator).to(like.device, torch.float64)
        return drawn.sub_(0.5).mul_(2 * reach)

    def _as_declared(self, wide: torch.Tensor) -> torch.Tensor:
        if self._precision != "tf32":
            return self._store(wide, getattr(torch, str(self._precision)))
        shrink = 1 - GAIN * _TF32_BIAS * self._rng.random()
        return self._round(wide, torch.bfloat16, _TF32_IN_BF16_STEPS) * shrink

    def disturb_result(
        self, op: Operator, args: Sequence[Any], wide: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        dtype = dtype.to_real()
        if op.name in arithmetic.CASTS:
            source = args[op.name == "copy"]
            return self._store(wide, dtype) if arithmetic.narrows(source, dtype) else wide
        if arithmetic.is_exact(op.name, args) or not wide.numel():
            return wide
        if op.name in arithmetic.FLUSHING and self._rng.random() < 0.5:
            wide = wide.masked_fill(wide.abs() < _FLUSHED_BELOW, 0)
        count = max(arithmetic.terms(op.name, args), _shrinkage(args, wide))
        times = math.sqrt(count) + min(count - 1, _LONGEST_CHAIN) * _CHAIN_ERROR
        if dtype not in _HALVES:
            return self._round(wide, dtype, times)
        return self._store(self._round(wide, torch.float32, times) if count > 1 else wide, dtype)

    def trace(self, op: Operator, args: Sequence[Any], result: torch.Tensor) -> None:
        given = [tensor for tensor in flatten(args) if has_shadow(tensor)]
        sources = [self.shadow(tensor) for tensor in given if tensor.dim()]
        shadow, product = self.shadow(result), op.name in arithmetic.PRODUCTS
        exact = arithmetic.is_exact(op.name, args)
        reduces = op.name in arithmetic.SUMS or (not exact and _shrinkage(args, result) > 1)
        shadow.computed = not exact or any(source.computed for source in sources)
        shadow.statistic = not product and (reduces or all(one.statistic for one in sources))
        shadow.forward = not self.in_backward
        trails = [(self.wide(tensor), self.shadow(tensor).trail) for tensor in given]
        if op.name in ("mm", "bmm") and len(trails) == 2:
            shadow.trail = follow_product(trails, result, self.in_backward, self._row_error)
        elif not product:
            shadow.trail = follow_elementwise(op.name, trails, result)

    def _row_error(self, sizes: torch.Tensor, terms: int) -> torch.Tensor:
        steps = 1.0 if self._storage else math.sqrt(terms)
        rounded = self._round(sizes, self._storage or torch.float32, steps)
        return (self._as_declared(rounded) if self._precision else rounded) - sizes

    def _recomputed(self, wide: torch.Tensor, scores: float) -> torch.Tensor:
        """Exponentials of scores of that size, worked out a second time."""
        reach = GAIN * _RECOMPUTED_ULPS * _FLOAT32.eps * scores
        self.overflowed |= reach > _OVERFLOWING_EXPONENT
        shape = (*wide.shape[:-1], 1) if self._rng.random() < 0.5 else wide.shape
        return wide * self._uniform(wide, shape, reach).clamp_(max=100).exp_()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if parts := in_parts(func, args):
            with self:
                return parts(*args, **kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)


def _shrinkage(args: Sequence[Any], result: torch.Tensor) -> int:
    """Input elements for each of the result's: over 1 in a reduction of any sort."""
    first = args[0] if args and isinstance(args[0], torch.Tensor) else result
    return max(1, first.numel() // max(result.numel(), 1))
