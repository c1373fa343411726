"""Run the reference in float64, with each result rounded once and every rule of noise applied."""

from collections.abc import Sequence
from typing import Any, Final

import torch

from kernelgauge.dispatch.operators import Operator, flat
from kernelgauge.judge import arithmetic
from kernelgauge.judge.fused import in_parts
from kernelgauge.judge.noise import (
    declared_precision,
    float32_scalars,
    flushed_subnormals,
    long_sums,
    narrow_operands,
    rearranged,
    recomputed_weights,
    row_sums,
    saved_activations,
)
from kernelgauge.judge.noise.draw import HALVES, Draw, Operand
from kernelgauge.judge.oracle import Oracle, has_shadow

_OPERAND_RULES: Final = (
    recomputed_weights,
    row_sums,
    narrow_operands,
    saved_activations,
    declared_precision,
    rearranged,
)


class NoisyOracle(Oracle):
    audits = False

    def __init__(self, draw: Draw) -> None:
        super().__init__()
        self._draw = draw

    @property
    def overflowed(self) -> bool:
        return self._draw.overflowed

    def disturb_argument(self, value: Any) -> Any:
        return float32_scalars.disturb_argument(self._draw, value)

    def disturb_scalar(self, value: float) -> float:
        return float32_scalars.disturb_constant(self._draw, value)

    def disturb_input(
        self, op: Operator, args: Sequence[Any], tensor: torch.Tensor, wide: torch.Tensor
    ) -> torch.Tensor:
        if arithmetic.is_exact(op.name, args):
            return wide
        operand = Operand(op.name, args, tensor, self.shadow(tensor), self.in_backward)
        for rule in _OPERAND_RULES:
            wide = rule.disturb(self._draw, operand, wide)
        return wide

    def disturb_result(
        self, op: Operator, args: Sequence[Any], wide: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        draw, dtype = self._draw, dtype.to_real()
        if op.name in arithmetic.CASTS:
            source = args[op.name == "copy"]
            return draw.store(wide, dtype) if arithmetic.narrows(source, dtype) else wide
        if arithmetic.is_exact(op.name, args) or not wide.numel():
            return wide
        wide = flushed_subnormals.flush(draw, op.name, wide)
        count = max(arithmetic.terms(op.name, args), _shrinkage(args, wide))
        times = long_sums.roundings(count)
        if dtype not in HALVES:
            return draw.round(wide, dtype, times)
        return draw.store(draw.round(wide, torch.float32, times) if count > 1 else wide, dtype)

    def trace(self, op: Operator, args: Sequence[Any], result: torch.Tensor) -> None:
        given = [tensor for tensor in flat(args) if has_shadow(tensor)]
        sources = [self.shadow(tensor) for tensor in given if tensor.dim()]
        shadow, product = self.shadow(result), op.name in arithmetic.PRODUCTS
        exact = arithmetic.is_exact(op.name, args)
        reduces = op.name in arithmetic.SUMS or (not exact and _shrinkage(args, result) > 1)
        shadow.computed = not exact or any(source.computed for source in sources)
        shadow.statistic = not product and (reduces or all(one.statistic for one in sources))
        shadow.forward = not self.in_backward
        trails = [(self.wide(tensor), self.shadow(tensor).trail) for tensor in given]
        if op.name in ("mm", "bmm") and len(trails) == 2:
            shadow.trail = row_sums.follow(self._draw, trails, result, self.in_backward)
        elif not product:
            shadow.trail = recomputed_weights.follow(op.name, trails, result)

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
