"""Run the reference in float64, with each result rounded once and every rule of noise applied."""

from collections.abc import Sequence
from typing import Any, Final

import torch

from kernelgauge.bridge.torch.dispatch.operators import Operator, flat
from kernelgauge.judge.noise.draw import HALVES, Draw, Operand
from kernelgauge.judge.noise.rules import (
    declared_precision,
    float32_scalars,
    flushed_subnormals,
    long_sums,
    lossless_operations,
    narrow_operands,
    rearranged,
    recomputed_weights,
    row_sums,
    saved_activations,
)
from kernelgauge.judge.oracle import arithmetic
from kernelgauge.judge.oracle.fused import in_parts
from kernelgauge.judge.oracle.mode import Oracle
from kernelgauge.judge.oracle.shadows import Shadow, has_shadow

_OPERAND_RULES: Final = (
    recomputed_weights,
    row_sums,
    narrow_operands,
    saved_activations,
    declared_precision,
    rearranged,
)


class NoisyOracle(Oracle):
    def __init__(self, draw: Draw) -> None:
        super().__init__()
        self._draw = draw

    @property
    def overflowed(self) -> bool:
        return self._draw.overflowed

    def meet_outside(self, storage: torch.UntypedStorage, shadow: Shadow) -> None:
        """The first run of the reference has kept a copy already."""

    def disturb_argument(self, value: Any) -> Any:
        return float32_scalars.disturb_argument(self._draw, value)

    def disturb_scalar(self, value: float) -> float:
        return float32_scalars.disturb_constant(self._draw, value)

    def disturb_input(
        self, op: Operator, args: Sequence[Any], tensor: torch.Tensor, wide: torch.Tensor
    ) -> torch.Tensor:
        if arithmetic.is_lossless(op.name, args):
            return wide
        if self._draw.spares_lossless and op.name in lossless_operations.WITH_LOSSLESS_INPUTS:
            return wide
        operand = Operand(op.name, args, tensor, self.shadows.of(tensor), self.in_backward)
        for rule in _OPERAND_RULES:
            wide = rule.disturb(self._draw, operand, wide)
        return wide

    def disturb_result(
        self, op: Operator, args: Sequence[Any], wide: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        noisy = self._rounded(op, args, wide, dtype.to_real())
        if noisy is wide or not self._draw.spares_lossless:
            return noisy
        is_lossless = lossless_operations.lossless_elements(op.name, args, self.wide, wide, dtype)
        return noisy if is_lossless is None else noisy.copy_(torch.where(is_lossless, wide, noisy))

    def _rounded(
        self, op: Operator, args: Sequence[Any], wide: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        draw = self._draw
        if op.name in arithmetic.CASTS:
            source = arithmetic.cast_source(op.name, args)
            return draw.store(wide, dtype) if arithmetic.narrows(source, dtype) else wide
        if arithmetic.is_lossless(op.name, args) or not wide.numel():
            return wide
        wide = flushed_subnormals.flush(draw, op.name, wide)
        count = max(arithmetic.terms(op.name, args), _shrinkage(args, wide))
        times = long_sums.roundings(count)
        if dtype not in HALVES:
            return draw.round(wide, dtype, times)
        return draw.store(draw.round(wide, torch.float32, times) if count > 1 else wide, dtype)

    def trace(self, op: Operator, args: Sequence[Any], result: torch.Tensor) -> None:
        given = [tensor for tensor in flat(args) if has_shadow(tensor)]
        sources = [self.shadows.of(tensor) for tensor in given if tensor.dim()]
        shadow, product = self.shadows.of(result), op.name in arithmetic.PRODUCTS
        is_lossless = arithmetic.is_lossless(op.name, args)
        reduces = op.name in arithmetic.SUMS or (not is_lossless and _shrinkage(args, result) > 1)
        shadow.computed = not is_lossless or any(source.computed for source in sources)
        shadow.statistic = not product and (reduces or all(source.statistic for source in sources))
        shadow.forward = not self.in_backward
        if op.name in ("mm", "bmm") and len(given) == 2:
            factors = [(self.wide(tensor), self.shadows.of(tensor)) for tensor in given]
            shadow.trail = row_sums.follow(self._draw, factors, result, self.in_backward)
        elif not product:
            trails = [(tensor, self.shadows.of(tensor).trail) for tensor in given]
            shadow.trail = recomputed_weights.follow(op.name, trails, self.wide, result)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if parts := in_parts(func, args):
            with self.again():
                return parts(*args, **kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)


def _shrinkage(args: Sequence[Any], result: torch.Tensor) -> int:
    """How many input elements there are for each of the result's. It is over 1 in a reduction."""
    first = args[0] if args and isinstance(args[0], torch.Tensor) else result
    return max(1, first.numel() // max(result.numel(), 1))
