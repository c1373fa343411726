"""Make the runs that the test of bias needs."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from kernelgauge.judge.bias.fit import FEWEST_ELEMENTS, Elements, ErrorFit, Shape
from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.noise.check import noisy_run
from kernelgauge.judge.noise.draw import GAIN
from kernelgauge.judge.numerics import as_numbers, ulp
from kernelgauge.judge.outputs import numbers_of
from kernelgauge.judge.runs import Expectation, Runs
from kernelgauge.judge.tolerance import tolerance_of
from kernelgauge.model.case import Case
from kernelgauge.model.declare import FixedInputs
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.op import Op

_COARSEST_BITS: Final = 11  # finer types are left to the noise allowance, which is sharp there
_NOISY_RUNS: Final = 8
_NOISE_DEVIATIONS: Final = 6.0
_MOST_CASES: Final = 128
_FEWEST_CASES: Final = 8


class BiasCheck:
    def __init__(self, op: Op, expectation: Expectation, runs: Runs) -> None:
        self._op, self._expectation, self._runs = op, expectation, runs

    def failure(self, step: int, seen: Comparison, bits: int, slack: float) -> Comparison | None:
        """Test a result that is within the noise allowance. `bits` is the case's precision."""
        if bits > _COARSEST_BITS:
            return None
        tolerance, elements = tolerance_of(self._op, seen.name), Elements(seen)
        # A constant or a row's statistic may be rounded once, and every element then shares that.
        shared = 2.0**-bits * max(tolerance.scale, 1) * slack + tolerance.approximates
        for shape in Shape:
            fit = elements.fit(shape, seen.actual)
            if abs(fit.bias) <= shared:
                continue
            limit, cases = shared + self._of_reference(step, seen, elements, shape), 1
            if fit.elements < FEWEST_ELEMENTS and shape is Shape.SCALING:
                fit, cases, limit = self._over_cases(step, seen, fit, shared)
            if fit.elements < FEWEST_ELEMENTS or abs(fit.bias) <= limit + fit.doubt:
                continue
            if cases == 1:
                limit += self._of_noise(step, seen, elements, shape)
            if abs(fit.bias) > limit + fit.doubt:
                return elements.failure(shape, fit, limit, cases)
        return None

    def _of_reference(self, step: int, seen: Comparison, elements: Elements, shape: Shape) -> float:
        own = numbers_of(self._expectation.reference, step, seen.name, seen.expected)
        return 0.0 if own is None else abs(elements.fit(shape, own).bias)

    def _of_noise(self, step: int, seen: Comparison, elements: Elements, shape: Shape) -> float:
        """The bias that the reference's own roundings could make, as that of a narrow mean does."""
        precision, squares = tolerance_of(self._op, seen.name).precision, 0.0
        for index in range(_NOISY_RUNS):
            run = noisy_run(self._expectation, precision, False, index)
            if run and (values := numbers_of(run, step, seen.name, seen.expected)) is not None:
                squares += elements.fit(shape, values).bias ** 2
        return _NOISE_DEVIATIONS / GAIN * math.sqrt(squares / _NOISY_RUNS)

    def _over_cases(
        self, step: int, seen: Comparison, first: ErrorFit, shared: float
    ) -> tuple[ErrorFit, int, float]:
        """A result with few elements, such as a loss, is pooled with those of further cases.

        This returns the pooled fit, the number of cases, and the bias that rounding explains.
        """
        ours: list[ErrorFit] = []
        theirs: list[ErrorFit] = []
        for fit, reference_fit in self._further_fits(step, seen):
            ours.append(fit)
            theirs.append(reference_fit)
            pooled, limit = ErrorFit.pooled(ours), shared + abs(ErrorFit.pooled(theirs).bias)
            if len(ours) >= _FEWEST_CASES:
                is_gone = pooled.bias * math.copysign(1, first.bias) <= limit
                if is_gone:
                    return first, 1, math.inf
                if pooled.elements >= FEWEST_ELEMENTS:
                    return pooled, len(ours), limit
        return first, 1, math.inf

    def _further_fits(self, step: int, seen: Comparison) -> Iterator[tuple[ErrorFit, ErrorFit]]:
        """Fit the kernel's errors and the reference's, on normal values of the same sizes."""
        runs, case = self._runs, self._expectation.sample.case
        if isinstance(self._op.builder, FixedInputs):
            return
        met: set[tuple[float, ...]] = set()
        for index in range(1, _MOST_CASES + 1):
            other = Case(case.params, case.dtype, (case.seed + index) % (1 << 32))
            other = replace(other, config=case.config, frozen=case.frozen, unused=case.unused)
            with contextlib.suppress(DeclarationError):
                expectation = runs.reference(runs.build(other))
                if seen.name not in expectation.in_float64[step - 1].values:
                    return
                expected = as_numbers(expectation.in_float64[step - 1].values[seen.name])
                if (values := tuple(expected.flatten()[:8].tolist())) in met:
                    return  # the builder ignores the seed
                met.add(values)
                if (steps := runs.kernel(expectation.sample)) is None:
                    return
                actual = numbers_of(steps, step, seen.name, expected)
                own = numbers_of(expectation.reference, step, seen.name, expected)
                if actual is not None and own is not None:
                    allowed = expected.abs() * 2.0**-8 + ulp(expected, seen.dtype)
                    result = replace(seen, actual=actual, expected=expected, allowed=allowed)
                    elements = Elements(result)
                    yield elements.fit(Shape.SCALING, actual), elements.fit(Shape.SCALING, own)
