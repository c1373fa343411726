"""With no reference, a gradient is held to the derivative of the kernel's own exact run.

One input at a time is nudged in a random direction, in float64. The change of the results,
weighted by the upstream gradients, must be what that input's gradient predicts.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Final

import torch

from kernelgauge.bridge.memory import elements_of
from kernelgauge.generate.copies import tensors
from kernelgauge.judge.exact_runs import ExactRuns
from kernelgauge.judge.numerics import as_numbers
from kernelgauge.judge.oracle.mode import Oracle
from kernelgauge.judge.oracle.rounders import DEVIATIONS, Perturbation
from kernelgauge.judge.oracle.shadows import has_shadow
from kernelgauge.judge.outputs import Outputs
from kernelgauge.judge.planted import Plant, plant_in_numbers
from kernelgauge.judge.runs import JudgeRuns, NoExactRun
from kernelgauge.judge.tolerance import tolerance_of
from kernelgauge.model.case import Sample
from kernelgauge.model.op import Op
from kernelgauge.model.tree import GRAD

# Shares of each element's own value. The second step is taken only to confirm a failure.
_STEPS: Final = (2.0**-20, 2.0**-24)
_RELATIVE: Final = 2.0**-14  # forward and backward may each have constants with seven digits
_FLOAT64_ERROR: Final = 2.0**-48
_SAFETY: Final = 4.0


@dataclass(frozen=True)
class Slope:
    """The derivative of the weighted results along one direction."""

    direction: torch.Tensor  # in the shape of the input
    value: float
    uncertainty: float  # how far the slopes on its two sides differ, as they do at a kink or a jump
    is_flat: bool  # no result moved at all


class Derivatives:
    """Judges the gradients of a sample's first step."""

    def __init__(self, op: Op, sample: Sample, runs: JudgeRuns) -> None:
        self._op, self._sample = op, replace(sample, steps=sample.steps[:1])
        self._runs = ExactRuns(runs, self._sample)
        self._forward_runs = ExactRuns(runs, replace(self._sample, upstream={}))
        self._slopes: dict[tuple[str, float], Slope] = {}
        self.no_exact_run: str | None = None  # why, as a clause

    @cached_property
    def _exact(self) -> Outputs | None:
        if self.no_exact_run is None:
            try:
                return self._runs.first(None).steps[0]
            except NoExactRun as reason:
                self.no_exact_run = str(reason)
        return None

    def exact_gradient(self, name: str) -> torch.Tensor | None:
        if self._exact is None or name not in self._exact.gradients:
            return None
        return as_numbers(self._exact.values[name])

    def obstacle(self, name: str) -> str | None:
        """Why the gradient cannot be judged, as a clause."""
        if (gradient := self.exact_gradient(name)) is None:
            return self.no_exact_run or "that run gives no such gradient"
        assert self._exact is not None
        given = self._exact.live[name]
        if given.is_complex() or not has_shadow(given):
            return f"the input is of type {given.dtype}"
        slope = self._slope(name, _STEPS[0])
        # Native code reads the rounded values, which a nudge does not change.
        if slope.is_flat and self._runs.may_run_native_code and (gradient * slope.direction).any():
            return "its results do not follow their input in float64"
        return None

    def rejects(self, name: str, plant: Plant) -> bool:
        gradient = self.exact_gradient(name)
        return gradient is not None and bool(self.fault(name, plant_in_numbers(plant, gradient)))

    def fault(self, name: str, gradient: torch.Tensor) -> str | None:
        """What is wrong with that exact gradient, as a clause."""
        assert self._exact is not None
        slope = self._slope(name, _STEPS[0])
        terms = torch.where(slope.direction != 0, gradient * slope.direction, 0)
        predicted = float(terms.sum())
        if not terms.isfinite().all():
            results = (self._exact.values[result] for result in self._exact.upstream)
            if all(values.isfinite().all() for values in results):
                return "it holds NaN or infinity where the results are finite"
            return None
        share = _RELATIVE + _SAFETY * tolerance_of(self._op, name).approximates
        allowed = share * float(terms.norm()) + _SAFETY * slope.uncertainty
        if not abs(predicted - slope.value) > allowed:
            return None
        closer = self._slope(name, _STEPS[1])
        allowed += _SAFETY * (closer.uncertainty + abs(closer.value - slope.value))
        allowed += DEVIATIONS * float((self._rounding_error(name) * slope.direction).norm())
        if not abs(predicted - slope.value) > allowed:
            return None
        return (
            f"along a random direction it predicts a slope of {predicted:.6g}, "
            f"and the results have {slope.value:.6g}"
        )

    def _rounding_error(self, name: str) -> torch.Tensor:
        """How far errors of float32's size move each element of the gradient."""
        gradient = self.exact_gradient(name)
        assert gradient is not None
        run = self._runs.repeat("perturbed", Perturbation(self._sample.case.seed))
        if run is None:
            return torch.full_like(gradient, torch.inf)
        return (as_numbers(run.steps[0].values[name]) - gradient).nan_to_num(0)

    def _slope(self, name: str, step: float) -> Slope:
        if (name, step) not in self._slopes:
            self._slopes[name, step] = self._measured(name.removesuffix(GRAD), step)
        return self._slopes[name, step]

    def _measured(self, path: str, step: float) -> Slope:
        assert self._exact is not None
        exact, sides, size, is_flat = self._exact, [], 0.0, True
        for signed_step in (step, -step):
            direction, nudged = self._nudged(path, signed_step)
            change = 0.0
            for result, upstream in exact.upstream.items():
                before, weights = as_numbers(exact.values[result]), as_numbers(upstream)
                after = nudged.values.get(result) if nudged else None
                if not isinstance(after, torch.Tensor) or as_numbers(after).shape != before.shape:
                    return Slope(direction, 0.0, torch.inf, is_flat=False)
                moved = torch.where(before.isfinite(), as_numbers(after) - before, 0)
                change += float((moved * weights.reshape(moved.shape)).sum())
                size += float((before.nan_to_num(0, 0, 0) * weights.reshape(moved.shape)).norm())
                is_flat = is_flat and not moved.any()
            sides.append(change / signed_step)
        uncertainty = abs(sides[0] - sides[1]) + _FLOAT64_ERROR * size / step
        return Slope(direction, sum(sides) / 2, uncertainty, is_flat)

    def _nudged(self, path: str, step: float) -> tuple[torch.Tensor, Outputs | None]:
        """The direction, and the forward pass one `step` along it. None if that raised."""
        given = tensors(self._sample.steps[0])
        change = _direction_in_memory(given, path, self._sample.case.seed)

        def nudge(oracle: Oracle, inputs: dict[str, Any]) -> None:
            oracle.shadows.of(tensors(inputs)[path]).memory.add_(change, alpha=step)

        try:
            outputs = self._forward_runs.run(None, prepare=nudge).steps[0]
        except Exception:
            outputs = None
        return _laid_out_as(change, given[path]), outputs


def _laid_out_as(memory: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _direction_in_memory(given: dict[str, torch.Tensor], path: str, seed: int) -> torch.Tensor:
    """One value for each element of the input's storage. It moves no other input.

    Each element moves in proportion to its value. So a zero, where a kink is likely, stays.
    """
    tensor = given[path].detach()
    storage = tensor.untyped_storage()
    values = elements_of(storage, tensor.dtype).double()
    is_moved = torch.zeros(len(values), dtype=torch.bool)
    _laid_out_as(is_moved, tensor).fill_(True)
    for other in given.values():
        shares_memory = other.layout == torch.strided and other.untyped_storage() is storage
        if shares_memory and other is not given[path] and other.dtype == tensor.dtype:
            _laid_out_as(is_moved, other).fill_(False)
    generator = torch.Generator().manual_seed(seed)
    weights = torch.randn(len(values), generator=generator, dtype=torch.float64)
    return torch.where(is_moved & values.isfinite(), values * weights, 0)
