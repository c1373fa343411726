"""Fit the errors of a result, to see whether they average out.

Rounding errors average out over many elements, and those of a wrong formula do not. So the errors
are fitted by a scaling of the whole result, and by an offset.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Final

import torch

from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.numerics import ulp

FEWEST_ELEMENTS: Final = 64  # with distinct values, since equal ones have equal errors
_STANDARD_ERRORS: Final = 5.0
_SURE_SHARE: Final = 1 / 8  # an element counts if its allowance is below this share of it
_MOST_ELEMENTS: Final = 1 << 16
_ROUNDED_ONCE: Final = 0.51  # in ulps


class BiasKind(StrEnum):
    SCALING = "scaling"
    OFFSET = "offset"


@dataclass(frozen=True)
class ErrorFit:
    """The errors of the elements that count, each as a share of its own size or of their RMS."""

    shares: torch.Tensor
    weights: torch.Tensor

    @classmethod
    def pooled(cls, fits: Sequence["ErrorFit"]) -> "ErrorFit":
        return cls(
            torch.cat([fit.shares for fit in fits]), torch.cat([fit.weights for fit in fits])
        )

    @property
    def bias(self) -> float:
        total = float(self.weights.sum())
        return float((self.shares * self.weights).sum()) / total if total else 0.0

    @property
    def elements(self) -> float:
        """The number of elements of equal weight that the fit is worth."""
        return float(self.weights.sum() ** 2 / self.weights.square().sum().clamp(min=1e-300))

    @property
    def uncertainty(self) -> float:
        """The most that independent errors of this size could add up to."""
        residuals = (self.shares - self.bias) * self.weights
        return _STANDARD_ERRORS * float(residuals.norm() / self.weights.sum())


class Elements:
    """The elements of a comparison that have sure digits, one for each distinct value."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        expected, allowed = comparison.expected.flatten(), comparison.allowed.flatten()
        is_sure = (allowed < expected.abs() * _SURE_SHARE) & comparison.actual.flatten().isfinite()
        places = is_sure.nonzero().flatten()
        places = places[:: len(places) // _MOST_ELEMENTS + 1]
        values, order = expected[places].sort()
        is_first = torch.ones_like(values, dtype=torch.bool)
        is_first[1:] = values[1:] != values[:-1]
        self._places = places[order[is_first]]
        self._expected, self._allowed = expected[self._places], allowed[self._places]

    def _unit(self, kind: BiasKind, expected: torch.Tensor) -> torch.Tensor:
        if kind is BiasKind.SCALING:
            return expected
        return torch.full_like(expected, float(self._expected.square().mean().sqrt()))

    def fit(self, kind: BiasKind, values: torch.Tensor) -> ErrorFit:
        """Fit the errors in `values`, which have the result's shape."""
        unit = self._unit(kind, self._expected)
        errors = values.flatten()[self._places] - self._expected
        weights = (unit / self._allowed).square_()
        if len(weights):  # so that a few elements with a narrow allowance do not decide alone
            weights = weights.clamp_(max=weights.median())
        return ErrorFit((errors / unit).nan_to_num_(0, 0, 0), weights)

    def failure(self, kind: BiasKind, fit: ErrorFit, limit: float, cases: int) -> Comparison | None:
        """The elements that err on the side of the bias, by more than rounding them once does."""
        comparison, unit = self._comparison, self._unit(kind, self._comparison.expected)
        tight = torch.maximum(
            unit.abs() * limit, ulp(comparison.expected, comparison.dtype) * _ROUNDED_ONCE
        )
        errors = comparison.actual - comparison.expected
        is_biased = (errors * unit.sign() * math.copysign(1, fit.bias) > tight) & errors.isfinite()
        if not is_biased.any():
            return None
        if kind is BiasKind.SCALING:
            what = f"{abs(fit.bias):.2%} too {'large' if fit.bias > 0 else 'small'}"
        else:
            what = f"too {'high' if fit.bias > 0 else 'low'} by {abs(fit.bias):.2%} of its RMS"
        where = f" over {cases} cases of these sizes" if cases > 1 else ""
        return replace(
            comparison,
            allowed=torch.where(is_biased, tight, comparison.allowed),
            ratio=torch.where(is_biased, errors.abs() / tight, comparison.ratio),
            needs_judge=cases == 1,
            diagnosis=f"The errors do not average out: the result is {what} on average{where}, "
            f"and rounding explains {limit:.2%}.",
        )
