"""Make the runs that the test of bias needs."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from kernelgauge.judge.bias.fit import FEWEST_ELEMENTS, BiasKind, Elements, ErrorFit
from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.noise.check import noisy_run
from kernelgauge.judge.noise.draw import GAIN
from kernelgauge.judge.numerics import as_numbers, ulp
from kernelgauge.judge.outputs import numbers_of
from kernelgauge.judge.runs import Expectation, JudgeRuns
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
    def __init__(self, op: Op, expectation: Expectation, runs: JudgeRuns) -> None:
        self._op, self._expectation, self._runs = op, expectation, runs

    def failure(
        self, step: int, comparison: Comparison, bits: int, slack: float
    ) -> Comparison | None:
        """Test a result that is within the noise allowance. `bits` is the case's precision."""
        if bits > _COARSEST_BITS:
            return None
        tolerance, elements = tolerance_of(self._op, comparison.name), Elements(comparison)
        # A constant or a row's statistic may be rounded once, and every element then shares that.
        shared = 2.0**-bits * max(tolerance.scale, 1) * slack + tolerance.approximates
        for kind in BiasKind:
            fit = elements.fit(kind, comparison.actual)
            if abs(fit.bias) <= shared:
                continue
            limit, cases = shared + self._of_reference(step, comparison, elements, kind), 1
            if fit.elements < FEWEST_ELEMENTS and kind is BiasKind.SCALING:
                fit, cases, limit = self._over_cases(step, comparison, fit, shared)
            if fit.elements < FEWEST_ELEMENTS or abs(fit.bias) <= limit + fit.uncertainty:
                continue
            if cases == 1:
                limit += self._of_noise(step, comparison, elements, kind)
            if abs(fit.bias) > limit + fit.uncertainty:
                return elements.failure(kind, fit, limit, cases)
        return None

    def _of_reference(
        self, step: int, comparison: Comparison, elements: Elements, kind: BiasKind
    ) -> float:
        own = numbers_of(self._expectation.reference, step, comparison.name, comparison.expected)
        return 0.0 if own is None else abs(elements.fit(kind, own).bias)

    def _of_noise(
        self, step: int, comparison: Comparison, elements: Elements, kind: BiasKind
    ) -> float:
        """The bias that the reference's own roundings could make, as that of a narrow mean does."""
        precision, squares = tolerance_of(self._op, comparison.name).precision, 0.0
        for index in range(_NOISY_RUNS):
            run = noisy_run(self._expectation, precision, False, index)
            values = numbers_of(run, step, comparison.name, comparison.expected) if run else None
            if values is not None:
                squares += elements.fit(kind, values).bias ** 2
        return _NOISE_DEVIATIONS / GAIN * math.sqrt(squares / _NOISY_RUNS)

    def _over_cases(
        self, step: int, comparison: Comparison, first: ErrorFit, shared: float
    ) -> tuple[ErrorFit, int, float]:
        """A result with few elements, such as a loss, is pooled with those of further cases.

        This returns the pooled fit, the number of cases, and the bias that rounding explains.
        """
        ours: list[ErrorFit] = []
        theirs: list[ErrorFit] = []
        for fit, reference_fit in self._further_fits(step, comparison):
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

    def _further_fits(
        self, step: int, comparison: Comparison
    ) -> Iterator[tuple[ErrorFit, ErrorFit]]:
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
                if comparison.name not in expectation.in_float64[step - 1].values:
                    return
                expected = as_numbers(expectation.in_float64[step - 1].values[comparison.name])
                if (values := tuple(expected.flatten()[:8].tolist())) in met:
                    return  # the builder ignores the seed
                met.add(values)
                if (steps := runs.kernel(expectation.sample)) is None:
                    return
                actual = numbers_of(steps, step, comparison.name, expected)
                own = numbers_of(expectation.reference, step, comparison.name, expected)
                if actual is not None and own is not None:
                    allowed = expected.abs() * 2.0**-8 + ulp(expected, comparison.dtype)
                    result = replace(comparison, actual=actual, expected=expected, allowed=allowed)
                    elements = Elements(result)
                    yield (
                        elements.fit(BiasKind.SCALING, actual),
                        elements.fit(BiasKind.SCALING, own),
                    )
