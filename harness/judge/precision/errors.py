"""The rules that hold a result's error to what ordinary roundings would make.

The exact run is repeated with some of the kernel's own roundings switched on, which shows how much
error each sort makes on this very input. Each rule is a function here, with its reason.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Final

import numpy as np
import torch

from kernelgauge.engines.core.sites import Rounded, Rounder, RoundingSite
from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.numerics import distance, rms, ulp
from kernelgauge.judge.oracle.rounders import SomeRoundings
from kernelgauge.model.findings import Cause

# Two samples of one error differ by a small factor, and errors add in quadrature: three times the
# ordinary error leaves that about a tenth of the variance.
_OUTWEIGHS: Final = 3.0
AMPLIFIED: Final = 8.0  # 64 narrow roundings in a row, none amplified, give this much
UNSTABLE: Final = 2.0**-10  # of the result's size: float32 has lost over half of its digits
DOUBLES: Final = 2.0  # a rounding that multiplies the error by this much is worth a warning
_SAMPLES: Final = 4  # one error, as constant inputs give, may be small by chance
_ENOUGH_ERRORS: Final = 10  # of comparable size, for their RMS to be sure within a third
_NARROW_FORMATS: Final = {8: "bfloat16", 11: "float16"}
_UNIFORM_RMS: Final = 12**-0.5  # of one rounding, in ulps


class Sort(Enum):
    """The sorts of rounding that a repeat of the exact run can switch on."""

    FLOAT32 = auto()
    OPERANDS = auto()  # the ordinary ones that narrow an operand of a matrix product
    UNAVOIDABLE = auto()  # both of those
    ORDINARY = auto()  # no narrower than the case's dtype, and not of a running sum
    ALL = auto()


@dataclass(frozen=True)
class Roundings:
    """The rounding sites of one sort, where the narrowest dtype has `bits` significant bits."""

    sort: Sort
    bits: int

    def __call__(self, site: RoundingSite) -> bool:
        is_float32 = site.format == "float32"
        is_ordinary = site.bits >= self.bits and site.rounded is not Rounded.ACCUMULATOR
        is_operand = is_ordinary and site.rounded is Rounded.OPERAND
        return {
            Sort.FLOAT32: is_float32,
            Sort.OPERANDS: is_operand and not is_float32,
            Sort.UNAVOIDABLE: is_operand or is_float32,
            Sort.ORDINARY: is_ordinary,
            Sort.ALL: True,
        }[self.sort]

    def rounder(self, seed: int | None) -> Rounder:
        """Round at these sites, with errors drawn from `seed` if there is one.

        Any kernel may narrow the operands of a product. So the unavoidable roundings include
        that, even where this kernel keeps them wide.
        """
        narrow = _NARROW_FORMATS.get(self.bits) if self.sort is Sort.UNAVOIDABLE else None
        return SomeRoundings(self, seed, narrow)


def least_error(expected: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The RMS error of rounding each exact element once."""
    return (ulp(expected, dtype) * _UNIFORM_RMS).masked_fill_(~expected.isfinite(), 0)


@dataclass(frozen=True)
class Errors:
    """The errors of one result: as the kernel is, and with only some of its roundings."""

    comparison: Comparison  # the kernel as it is, with the noise allowance
    bits: int
    with_only: Callable[[Roundings, int], torch.Tensor]  # the n-th sample of that error
    # An RMS that a gradient's errors are also held against, as it may cancel to nothing. 0 for a
    # result.
    usual_size: Callable[[], float]
    plain_size: Callable[[], float]  # its RMS on normal inputs
    given: torch.dtype  # the finest among the inputs' floats

    @cached_property
    def _actual(self) -> torch.Tensor:
        return distance(self.comparison.actual, self.comparison.expected)

    @cached_property
    def _unit(self) -> torch.Tensor:
        """The unit of each element's error, so that a huge mask value's drowns no other."""
        wrong = self._actual[self.comparison.wrong]
        return self.comparison.allowed.clamp(min=float(wrong.mean()) if len(wrong) else 1e-300)

    def norm(self, errors: torch.Tensor) -> float:
        return rms(errors / self._unit)

    @cached_property
    def actual(self) -> float:
        return self.norm(self._actual)

    @cached_property
    def least(self) -> float:
        return self.norm(least_error(self.comparison.expected, self.comparison.dtype))

    def _within(self, factor: float, sort: Sort) -> bool:
        """Whether the actual error is within `factor` of what those roundings alone make.

        It is never held to less than rounding a result of the usual size once.
        """
        roundings = Roundings(sort, self.bits)
        samples = (self.norm(self.with_only(roundings, at)) for at in range(_SAMPLES))
        if self.actual <= factor * self.least or any(self.actual <= factor * s for s in samples):
            return True
        usual = torch.full_like(self._unit, self.usual_size())
        return self.actual <= factor * self.norm(least_error(usual, self.comparison.dtype))

    def _has_enough_errors(self) -> bool:
        """Whether their RMS is sure. It is not if a few dominate, or equal elements share one."""
        errors = (self._actual / self._unit).nan_to_num_(0, 0).flatten().numpy(force=True)
        values = self.comparison.expected.nan_to_num(0, 0, 0).flatten().numpy(force=True)
        squares = np.unique(errors + 1j * values).real ** 2
        return bool(squares.sum() ** 2 >= _ENOUGH_ERRORS * (squares**2).sum() > 0)

    def is_doubled(self, reference_error: torch.Tensor) -> bool:
        """Whether the error is twice that of the unavoidable roundings, and of the reference."""
        if self.actual <= DOUBLES * max(self.least, self.norm(reference_error)):
            return False
        unavoidable = self.with_only(Roundings(Sort.UNAVOIDABLE, self.bits), 0)
        return self._has_enough_errors() and self.actual > DOUBLES * self.norm(unavoidable)

    def narrow_sum(self, reference_error: torch.Tensor) -> Comparison | None:
        """A failure, if a rounding that is not ordinary outweighs all others and the reference's.

        The noise allowance bounds each element, and so lets an error pass that is several times
        too large in all of them.
        """
        if self.actual <= _OUTWEIGHS * max(self.least, self.norm(reference_error)):
            return None
        if not self._has_enough_errors() or self._within(_OUTWEIGHS, Sort.ORDINARY):
            return None
        ordinary = self.norm(self.with_only(Roundings(Sort.ORDINARY, self.bits), 0))
        allowed = self._unit * (_OUTWEIGHS * max(self.least, ordinary))
        ratio = (self._actual / allowed).nan_to_num_(0, 0)
        failure = replace(self.comparison, allowed=allowed, ratio=ratio, needs_exact_run=True)
        return replace(failure, cause=Cause.ROUNDING)

    def as_ordinary(self) -> Comparison | None:
        """A pass for a result beyond the noise allowance, if ordinary roundings explain that.

        The noise follows the reference's operators, and a right kernel may round elsewhere.
        """
        if (
            not self._actual[self.comparison.wrong].isfinite().all()
        ):  # an overflow is never ordinary
            return None
        widened = self._allowing(_OUTWEIGHS, Sort.ALL)
        if widened.margin > 1 or not self._within(_OUTWEIGHS, Sort.ORDINARY):
            if (inner := self._with_inner_roundings(widened.margin)) is None:
                return None
            widened = inner
        if self.actual > AMPLIFIED * self.least and (self._is_amplified() or self._is_unstable()):
            return None
        return replace(widened, is_measured=True)

    def _allowing(self, factor: float, sort: Sort) -> Comparison:
        """With room for `factor` times the largest error that those roundings make."""
        roundings, allowed = Roundings(sort, self.bits), self.comparison.allowed
        for sample in range(_SAMPLES):
            largest = (self.with_only(roundings, sample) / self._unit).nan_to_num(0, 0).max()
            allowed = torch.maximum(allowed, self._unit * (factor * largest))
            ratio = torch.minimum((self._actual / allowed).nan_to_num_(0, 0), self.comparison.ratio)
            if ratio.max() <= 1:
                break
        return replace(self.comparison, allowed=allowed, ratio=ratio)

    def _with_inner_roundings(self, margin: float) -> Comparison | None:
        """A pass, if float32 explains the error once the steps inside an operator are counted.

        A sum or a product rounds at each step, and the repeats round only its result.
        """
        if margin * _OUTWEIGHS > AMPLIFIED:  # too far off to be worth the runs
            return None
        widened = self._allowing(AMPLIFIED, Sort.FLOAT32)
        return widened if widened.margin <= 1 else None

    def _is_amplified(self) -> bool:
        """Whether a later cancellation magnifies the rounding of a narrow value.

        A result that has merely vanished, in an exponential's tail or as a product of nearly
        orthogonal vectors, has a large relative error too. So its size on normal inputs counts.
        """
        if self._within(AMPLIFIED, Sort.UNAVOIDABLE):
            return False
        sizes = torch.full_like(self._unit, self.plain_size()), self.comparison.expected
        once = max(self.norm(least_error(size, self._standard())) for size in sizes)
        return self.actual > AMPLIFIED * once

    def _standard(self) -> torch.dtype:
        """The type in whose roundings an error counts as amplified.

        A float32 loss of stored bfloat16 logits has their error, with nothing amplified. That is no
        excuse for a result which was rounded at the end, and only then widened.
        """
        values = self.comparison.actual
        if self.given.itemsize >= self.comparison.dtype.itemsize:
            return self.comparison.dtype
        is_widened = (
            len(values.unique()) >= _ENOUGH_ERRORS and values.to(self.given).eq(values).all()
        )
        return self.comparison.dtype if is_widened else self.given

    def _is_unstable(self) -> bool:
        """Whether the formula cancels so much that float32 loses over half of its digits."""
        size = torch.full_like(self._unit, self.usual_size())
        limit = UNSTABLE * max(self.norm(self.comparison.expected), self.norm(size))
        if self.actual <= limit:
            return False
        in_float32 = self.with_only(Roundings(Sort.FLOAT32, self.bits), 0)
        return self.norm(in_float32) > limit and bool((in_float32 > self.comparison.allowed).any())
