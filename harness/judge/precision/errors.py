"""The second question: is the kernel's rounding of the ordinary sort?

The exact run is repeated with some of the kernel's own roundings switched on, which shows how much
error each sort makes on this very input. Each rule is a function here, with its reason.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Final

import numpy as np
import torch

from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.numerics import distance, rms, ulp
from kernelgauge.judge.oracle.rounders import SomeRoundings
from kernelgauge.model.findings import Cause
from kernelgauge.model.rounding import Rounded, Rounder, RoundingSite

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


@dataclass(frozen=True)
class Roundings:
    """A set of rounding sites, for a case whose narrowest dtype has `bits` significant bits."""

    name: str
    bits: int

    def __call__(self, site: RoundingSite) -> bool:
        is_float32 = site.format == "float32"
        is_ordinary = site.bits >= self.bits and site.rounded is not Rounded.ACCUMULATOR
        return {
            "float32": is_float32,
            "operands": not is_float32 and is_ordinary and site.rounded is Rounded.OPERAND,
            "unavoidable": is_float32 or (is_ordinary and site.rounded is Rounded.OPERAND),
            "ordinary": is_ordinary,
            "all": True,
        }[self.name]

    def rounder(self, seed: int | None) -> Rounder:
        """Any product's operands may be narrowed, so that is unavoidable wherever the cast is."""
        chosen = SomeRoundings(self, seed)
        narrow = _NARROW_FORMATS.get(self.bits) if self.name == "unavoidable" else None

        def at_site(site: RoundingSite, x: np.ndarray) -> np.ndarray:
            narrows = narrow and site.rounded is Rounded.OPERAND and site.bits > self.bits
            return chosen(replace(site, format=str(narrow)) if narrows else site, x)

        return at_site


def least_error(expected: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The RMS error of rounding each exact element once."""
    return (ulp(expected, dtype) * _UNIFORM_RMS).masked_fill_(~expected.isfinite(), 0)


@dataclass(frozen=True)
class Errors:
    """The errors of one result: as the kernel is, and with only some of its roundings."""

    seen: Comparison  # the kernel as it is, with the noise allowance
    bits: int
    with_only: Callable[[Roundings, int], torch.Tensor]  # the n-th sample of that error
    # An RMS that a gradient's errors are also held against, as it may cancel to nothing. 0 for a
    # result.
    usual_size: Callable[[], float]
    plain_size: Callable[[], float]  # its RMS on normal inputs
    given: torch.dtype  # the finest among the inputs' floats

    @cached_property
    def _actual(self) -> torch.Tensor:
        return distance(self.seen.actual, self.seen.expected)

    @cached_property
    def _unit(self) -> torch.Tensor:
        """Errors count in these, so that the rounding of a huge mask value drowns no other."""
        wrong = self._actual[self.seen.wrong]
        return self.seen.allowed.clamp(min=float(wrong.mean()) if len(wrong) else 1e-300)

    def norm(self, errors: torch.Tensor) -> float:
        return rms(errors / self._unit)

    @cached_property
    def actual(self) -> float:
        return self.norm(self._actual)

    @cached_property
    def least(self) -> float:
        return self.norm(least_error(self.seen.expected, self.seen.dtype))

    def _within(self, factor: float, name: str) -> bool:
        """Whether the actual error is within `factor` of what those roundings alone make.

        It is never held to less than rounding a result of the usual size once.
        """
        roundings = Roundings(name, self.bits)
        samples = (self.norm(self.with_only(roundings, at)) for at in range(_SAMPLES))
        if self.actual <= factor * self.least or any(self.actual <= factor * s for s in samples):
            return True
        usual = torch.full_like(self._unit, self.usual_size())
        return self.actual <= factor * self.norm(least_error(usual, self.seen.dtype))

    def _has_enough_errors(self) -> bool:
        """A few large errors, or the same one in equal elements, count as few samples."""
        errors = (self._actual / self._unit).nan_to_num_(0, 0).flatten().numpy(force=True)
        values = self.seen.expected.nan_to_num(0, 0, 0).flatten().numpy(force=True)
        squares = np.unique(errors + 1j * values).real ** 2
        return bool(squares.sum() ** 2 >= _ENOUGH_ERRORS * (squares**2).sum() > 0)

    def is_doubled(self, reference_error: torch.Tensor) -> bool:
        """Whether the error is twice that of the unavoidable roundings, and of the reference."""
        if self.actual <= DOUBLES * max(self.least, self.norm(reference_error)):
            return False
        unavoidable = self.with_only(Roundings("unavoidable", self.bits), 0)
        return self._has_enough_errors() and self.actual > DOUBLES * self.norm(unavoidable)

    def narrow_sum(self, reference_error: torch.Tensor) -> Comparison | None:
        """A failure, if a rounding that is not ordinary outweighs all others and the reference's.

        The noise allowance bounds each element, and so lets an error pass that is several times
        too large in all of them.
        """
        if self.actual <= _OUTWEIGHS * max(self.least, self.norm(reference_error)):
            return None
        if not self._has_enough_errors() or self._within(_OUTWEIGHS, "ordinary"):
            return None
        ordinary = self.norm(self.with_only(Roundings("ordinary", self.bits), 0))
        allowed = self._unit * (_OUTWEIGHS * max(self.least, ordinary))
        ratio = (self._actual / allowed).nan_to_num_(0, 0)
        failure = replace(self.seen, allowed=allowed, ratio=ratio, needs_exact_run=True)
        return replace(failure, cause=Cause.ROUNDING)

    def as_ordinary(self) -> Comparison | None:
        """A pass for a result beyond the noise allowance, if ordinary roundings explain that.

        The noise follows the reference's operators, and a right kernel may round elsewhere.
        """
        if not self._actual[self.seen.wrong].isfinite().all():  # an overflow is never ordinary
            return None
        widened = self._allowing(_OUTWEIGHS, "all")
        if widened.margin > 1 or not self._within(_OUTWEIGHS, "ordinary"):
            if (inner := self._with_inner_roundings(widened.margin)) is None:
                return None
            widened = inner
        if self.actual > AMPLIFIED * self.least and (self._is_amplified() or self._is_unstable()):
            return None
        return replace(widened, is_measured=True)

    def _allowing(self, factor: float, name: str) -> Comparison:
        """With room for `factor` times the largest error that those roundings make."""
        roundings, allowed = Roundings(name, self.bits), self.seen.allowed
        for sample in range(_SAMPLES):
            largest = (self.with_only(roundings, sample) / self._unit).nan_to_num(0, 0).max()
            allowed = torch.maximum(allowed, self._unit * (factor * largest))
            ratio = torch.minimum((self._actual / allowed).nan_to_num_(0, 0), self.seen.ratio)
            if ratio.max() <= 1:
                break
        return replace(self.seen, allowed=allowed, ratio=ratio)

    def _with_inner_roundings(self, margin: float) -> Comparison | None:
        """A pass, if float32 explains the error once the steps inside an operator are counted.

        A sum or a product rounds at each step, and the repeats round only its result.
        """
        if margin * _OUTWEIGHS > AMPLIFIED:  # too far off to be worth the runs
            return None
        widened = self._allowing(AMPLIFIED, "float32")
        return widened if widened.margin <= 1 else None

    def _is_amplified(self) -> bool:
        """A narrow value may be stored, but not where a later cancellation makes much of that.

        A result that has merely vanished, in an exponential's tail or as a product of nearly
        orthogonal vectors, has a large relative error too. So its size on normal inputs counts.
        """
        if self._within(AMPLIFIED, "unavoidable"):
            return False
        sizes = torch.full_like(self._unit, self.plain_size()), self.seen.expected
        once = max(self.norm(least_error(one, self._standard())) for one in sizes)
        return self.actual > AMPLIFIED * once

    def _standard(self) -> torch.dtype:
        """The type in whose roundings an error counts as amplified.

        A float32 loss of stored bfloat16 logits has their error, with nothing amplified. That is no
        excuse for a result which was rounded at the end, and only then widened.
        """
        values = self.seen.actual
        if self.given.itemsize >= self.seen.dtype.itemsize:
            return self.seen.dtype
        is_widened = (
            len(values.unique()) >= _ENOUGH_ERRORS and values.to(self.given).eq(values).all()
        )
        return self.seen.dtype if is_widened else self.given

    def _is_unstable(self) -> bool:
        """A formula may cancel more than the reference's, so long as float32 bears that."""
        size = torch.full_like(self._unit, self.usual_size())
        limit = UNSTABLE * max(self.norm(self.seen.expected), self.norm(size))
        if self.actual <= limit:
            return False
        in_float32 = self.with_only(Roundings("float32", self.bits), 0)
        return self.norm(in_float32) > limit and bool((in_float32 > self.seen.allowed).any())
