"""Make the runs that the question of precision needs, for one output that has an exact run.

The kernel's own roundings say what error to expect. The reference's noisy runs, which cost the
most, are made only where those do not explain it, before the output is called wrong.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final

import torch

from kernelgauge.engines.core.constants import is_short
from kernelgauge.generate.copies import tensors
from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.exact_runs import ExactRuns
from kernelgauge.judge.noise.check import NoiseCheck
from kernelgauge.judge.numerics import distance, rms, ulp
from kernelgauge.judge.oracle.mode import Oracle
from kernelgauge.judge.oracle.shadows import WIDER, has_shadow
from kernelgauge.judge.outputs import numbers_of
from kernelgauge.judge.precision.errors import AMPLIFIED, UNSTABLE, Errors, Roundings, Sort
from kernelgauge.judge.precision.small_elements import NEGLIGIBLE, Losses, lost_share
from kernelgauge.judge.result_sizes import ResultSizes
from kernelgauge.judge.runs import ExactRun, Expectation
from kernelgauge.model.findings import Cause
from kernelgauge.model.options import Tolerance

_JITTERS: Final = 2
_JITTER: Final = 0.2  # the inputs are moved by up to this share
# This share of the lost elements must be lost on the moved inputs too. By chance, 1% are.
_PERSISTING: Final = 1 / 8
_OPERAND_SAMPLES: Final = 4


def _jitter(seed: int, oracle: Oracle, inputs: dict[str, Any]) -> None:
    """Move the inputs' shadows. Labels, masks and other plain constants stay as they are."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in filter(has_shadow, tensors(inputs).values()):
        shadow = oracle.shadows.of(tensor)
        if not is_short(shadow.memory.numpy()):
            factors = torch.empty_like(shadow.memory)
            shadow.memory.mul_(factors.uniform_(1 - _JITTER, 1 + _JITTER, generator=generator))


@dataclass(frozen=True)
class PrecisionCheck:
    expectation: Expectation
    noise: NoiseCheck
    runs: ExactRuns
    first: ExactRun
    sizes: ResultSizes
    step: int
    name: str
    exact: torch.Tensor
    bits: int  # of the narrowest type that the op is expected to round to
    tolerance: Tolerance

    def compare(self, comparison: Comparison, by_noise: Callable[[], Comparison]) -> Comparison:
        """Apply the rules of precision, the cheapest first.

        `comparison` has the part of the noise allowance that costs no run. `by_noise` has all.
        """
        if comparison.dtype not in WIDER:
            return comparison if comparison.margin <= 1 else by_noise()
        may_excuse = self.tolerance.scale >= 1
        passed = (
            self.errors(comparison).as_ordinary() if comparison.margin > 1 and may_excuse else None
        )
        if passed is None and comparison.margin > 1:
            comparison = by_noise()
            passed = (
                self.errors(comparison).as_ordinary()
                if comparison.margin > 1 and may_excuse
                else None
            )
        if passed is None and comparison.margin > 1:
            return comparison
        if passed is None and (failure := self._narrow_sum(comparison)):
            return failure
        return self._lost_elements(passed or comparison) or passed or comparison

    @property
    def _rounds_ordinarily(self) -> bool:
        return all(map(Roundings(Sort.ORDINARY, self.bits), self.first.sites))

    def _with_only(self, roundings: Roundings, sample: int) -> torch.Tensor:
        """The error that those roundings alone make. Sample 0 rounds just as the kernel does."""
        if roundings.sort is Sort.ORDINARY and self._rounds_ordinarily:
            roundings = Roundings(Sort.ALL, self.bits)
        run = self.runs.repeat((roundings, sample), roundings.rounder(sample or None))
        values = numbers_of(run.steps, self.step, self.name, self.exact) if run else None
        return distance(self.exact if values is None else values, self.exact)

    def errors(self, comparison: Comparison) -> Errors:
        inputs = tensors(self.expectation.sample.steps[self.step - 1]).values()
        floats = [tensor.dtype.to_real() for tensor in inputs if tensor.dtype in WIDER]
        return Errors(
            comparison,
            self.bits,
            self._with_only,
            partial(self.sizes.usual, self.step, self.name),
            partial(self.sizes.plain, self.step, self.name),
            min(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64),
        )

    def _reference_error(self, comparison: Comparison) -> torch.Tensor:
        own = numbers_of(self.expectation.reference, self.step, self.name, comparison.expected)
        return distance(comparison.expected if own is None else own, comparison.expected)

    def _narrow_sum(self, comparison: Comparison) -> Comparison | None:
        if self.tolerance.scale > 1 or self.tolerance.precision or self._rounds_ordinarily:
            return None
        errors = self.errors(replace(comparison, expected=self.exact))
        return errors.narrow_sum(self._reference_error(comparison))

    def is_doubled(self, comparison: Comparison) -> bool:
        """Whether roundings that could be avoided make at least half of the error."""
        errors = self.errors(replace(comparison, expected=self.exact))
        return comparison.dtype in WIDER and errors.is_doubled(self._reference_error(comparison))

    def _lost_elements(self, comparison: Comparison) -> Comparison | None:
        """A failure, if small elements are lost. Each step costs more than the one before."""
        share = lost_share(self.bits) * max(self.tolerance.scale, 1)
        losses = Losses.of(comparison.actual, self.exact, share)
        if not losses.are_many(losses.lost):
            return None
        for room in self._allowances(comparison):
            losses = losses.allowing(room)
            if not losses.are_beyond_chance():
                return None
        if (lost := self._persisting(losses)) is None:
            return None
        losses = replace(losses, allowed=losses.allowed.masked_fill(~lost, torch.inf))
        for room in self._allowances_from_runs():
            losses = losses.allowing(room)
            if not losses.are_many(losses.lost) or losses.lost.sum() < _PERSISTING * lost.sum():
                return None
        ratio = torch.where(losses.lost, losses.errors / losses.allowed, comparison.ratio)
        allowed = torch.where(losses.lost, losses.allowed, comparison.allowed)
        failure = replace(comparison, allowed=allowed, ratio=ratio, needs_exact_run=True)
        return replace(failure, cause=Cause.ROUNDING)

    def _allowances(self, comparison: Comparison) -> Iterator[torch.Tensor | float]:
        """Further allowances for a small element, each of which costs more to work out."""
        size = rms(self.exact)
        rounded = 2 * ulp(self.exact, comparison.dtype) + AMPLIFIED * self._reference_error(
            comparison
        )
        yield rounded.clamp_(min=NEGLIGIBLE * min(size, 1))
        usual = self.sizes.usual(self.step, self.name)
        yield usual * max(UNSTABLE, AMPLIFIED * 2.0 ** -(self.bits + 1))
        plain = self.sizes.plain(self.step, self.name)
        yield NEGLIGIBLE * max(size, plain) / max(plain, 1)

    def _persisting(self, losses: Losses) -> torch.Tensor | None:
        """The lost elements that are lost on slightly other inputs too, if there are enough."""
        lost, fewest = losses.lost, _PERSISTING * int(losses.lost.sum())
        for seed in range(_JITTERS):
            found = []
            for rounder in (None, Roundings(Sort.ALL, self.bits).rounder(None)):
                key = "jittered", seed, rounder is None
                run = self.runs.repeat(key, rounder, prepare=partial(_jitter, seed))
                found.append(numbers_of(run.steps, self.step, self.name, lost) if run else None)
            exact, rounded = found
            if exact is None or rounded is None:
                return None
            lost = lost & Losses.of(rounded, exact, losses.share).lost
            if int(lost.sum()) < fewest or not losses.are_many(lost):
                return None
        return lost

    def _allowances_from_runs(self) -> Iterator[torch.Tensor]:
        """The errors that products' operands make in each element, and then the reference."""
        for sample in range(_OPERAND_SAMPLES):
            yield AMPLIFIED * self._with_only(Roundings(Sort.OPERANDS, self.bits), sample)
        yield from self.noise.noise_by_element(self.step, self.name)
