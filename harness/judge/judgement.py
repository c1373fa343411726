"""Put the two questions to each output of a sample: is its logic right, and is it precise?"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property, partial
from typing import Final

import torch

from kernelgauge.engines.core.sites import SIGNIFICANT_BITS
from kernelgauge.generate.copies import tensors
from kernelgauge.judge.bias.check import BiasCheck
from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.diagnosis.tracing import Diagnosis
from kernelgauge.judge.evidence import Evidence, family
from kernelgauge.judge.gpu_review import EmulatedComparison, reviewed
from kernelgauge.judge.logic.check import LogicCheck
from kernelgauge.judge.logic.rule import RUNS_FOR_TIES
from kernelgauge.judge.noise.check import NoiseCheck
from kernelgauge.judge.numerics import as_numbers, distance
from kernelgauge.judge.oracle.shadows import WIDER
from kernelgauge.judge.outputs import Outputs, numbers_of
from kernelgauge.judge.planted import Plant, plant_in, plant_in_numbers
from kernelgauge.judge.precision import accumulation
from kernelgauge.judge.precision.check import PrecisionCheck
from kernelgauge.judge.result_sizes import ResultSizes
from kernelgauge.judge.runs import Expectation, JudgeRuns, NoExactRun
from kernelgauge.judge.tolerance import tolerance_of
from kernelgauge.model.findings import Finding, Kind, SourceLine
from kernelgauge.model.op import Op, dtype_name

_HASTY_RUNS: Final = 4
_NEAR: Final = 0.5  # a margin above this is worked out with more care before it is reported
_MEASURING_RUNS: Final = 4  # A search makes these once for each output, to measure its sharpness.
# A planted error is rejected after that many runs if over this share of its elements is still
# wrong. Each run explains half of the near ties, so they cannot leave as many.
_EARLY_REJECTIONS: Final = ((2, 0.75), (4, 0.45))
_FEW_ELEMENTS: Final = 256  # among so few integers, those shares are a matter of chance


class Effort(Enum):
    """How much work goes into a failure."""

    HASTY = "a failure may be a near tie: for shrinking, whose outcome is judged again"
    SURE = "a failure is sure"
    DIAGNOSED = "a failure is also traced to its source line"


@dataclass(frozen=True)
class LaunchFacts:
    """What the judge needs to know of the launches that computed an output."""

    has_launches: bool = False
    # The matrix products that were summed as the card's tensor cores sum them.
    modelled_dots: frozenset[SourceLine] = frozenset()


@dataclass(frozen=True)
class KernelOutput:
    """One output of the kernel, whose elements pair up with the oracle's."""

    step: int  # from 1
    name: str
    values: torch.Tensor
    slack: float  # a factor on its allowance
    launches: LaunchFacts


class Judgement:
    """The judge of one sample. Its outputs and its steps share the runs."""

    def __init__(
        self,
        op: Op,
        expectation: Expectation,
        runs: JudgeRuns,
        effort: Effort,
        so_far: Evidence | None = None,
        emulated: EmulatedComparison | None = None,
    ) -> None:
        """A search passes its evidence `so_far`, and then has margins and sharpness measured.

        A caller on a GPU passes `emulated`, by which a failure is reviewed.
        """
        self._op, self._runs, self._effort, self._emulated = op, runs, effort, emulated
        self.expectation = expectation
        self._logic = LogicCheck(expectation, runs)
        self._literal_logic = LogicCheck(expectation, runs, is_literal=True)
        self._noise = NoiseCheck(op, expectation)
        self._bias = BiasCheck(op, expectation, runs)
        self._sizes = ResultSizes(op, expectation, runs)
        self._most_runs = _HASTY_RUNS if effort is Effort.HASTY else None
        self._margin = so_far.margin if so_far else 1.0
        self._measured = set(so_far.sharpness) if so_far else None
        # A search looks for avoidable roundings once, in its opening case of ragged sizes.
        case = expectation.sample.case
        self._warns_of_roundings = so_far is not None and case.first_call and len(case.specs) == 1
        self._plant: Callable[[torch.Tensor], torch.Tensor] | None = None  # for the exact run
        self.no_exact_run: str | None = None  # why there is none, as a clause
        self.warnings: list[Finding] = []
        self.notes: list[str] = []

    @property
    def skips_compiled_code(self) -> bool:
        """Whether the exact run is of the Python that was given to torch.compile."""
        return self._logic.runs.skips_compiled_code

    @property
    def has_exact_run(self) -> bool:
        """Whether an exact run has shown that torch and Triton alone computed the outputs."""
        was_made = self._logic.has_made_exact_run and self.no_exact_run is None
        return was_made and not self.skips_compiled_code

    @property
    def may_run_native_code(self) -> bool:
        return self._logic.runs.may_run_native_code

    def compare(self, output: KernelOutput) -> Comparison:
        """The output is wrong if the comparison's margin is above 1."""
        if output.launches.modelled_dots and (comparison := self._with_ideal_sums(output)):
            return comparison
        step, name, slack = output.step, output.name, output.slack
        extra = self._sizes.approximation(step, name)
        by_noise = partial(
            self._noise.compare,
            step,
            name,
            output.values,
            self._margin,
            slack,
            extra=extra,
            usual_size=partial(self._sizes.plain, step, name),
        )
        comparison = None
        if self.no_exact_run is None and name not in self.expectation.in_float64[step - 1].arrays:
            try:
                comparison = self._with_exact_run(step, name, by_noise, extra, slack)
            except NoExactRun as reason:
                self.no_exact_run = str(reason)
        needs_bias_test = comparison is None or self._logic.is_incomplete
        comparison = comparison or by_noise(most_runs=self._most_runs)
        if needs_bias_test and comparison.margin <= 1 and comparison.dtype in WIDER:
            comparison = self._bias.failure(step, comparison, self._bits(name), slack) or comparison
        if comparison.margin > 1 and output.launches.has_launches and self._emulated:
            comparison = reviewed(comparison, self._emulated(step, name, slack))
        if comparison.margin <= 1 and comparison.is_measured:
            self._margin = max(self._margin, comparison.margin)
        return comparison

    @cached_property
    def _calls_with_both_sums(self) -> list[list[Outputs]]:
        return self._runs.kernel_with_both_sums(self.expectation.sample)

    def _with_ideal_sums(self, output: KernelOutput) -> Comparison | None:
        """Judge the output without the error of the card's own sums, and then allow for that."""
        calls = [tensors(steps[output.step - 1].values) for steps in self._calls_with_both_sums]
        if not calls or not all(output.name in call for call in calls):
            return None
        modelled, ideal = (call[output.name] for call in calls)
        values = accumulation.with_ideal_sums(output.values, modelled, ideal)
        judged = self.compare(replace(output, values=values, launches=LaunchFacts()))
        widened, is_largest = accumulation.allowing(judged, output.values)
        if is_largest:
            self.notes.append(accumulation.warning(output.launches.modelled_dots, self._runs.gpu))
        return widened

    @cached_property
    def _for_planted_errors(self) -> "Judgement":
        """A copy that shares this judge's runs, and leaves its margin and its notes alone."""
        judge = copy.copy(self)
        judge._effort, judge._margin, judge._measured, judge.notes = Effort.SURE, 1.0, None, []
        judge._warns_of_roundings = False
        return judge

    def rejects(self, output: KernelOutput, plant: Plant, before: torch.Tensor | None) -> bool:
        """Whether a kernel would fail if it had that error in this output and in its exact run.

        `before` is what a mutated input held before the call.
        """
        actual = output.values
        wrong = plant_in(plant, actual, before)
        changed = int(distance(as_numbers(wrong), as_numbers(actual)).count_nonzero())
        judge, planted = self._for_planted_errors, replace(output, values=wrong)
        if plant is Plant.ZEROS and tolerance_of(self._op, output.name).scale > 1:
            judge._plant = None  # An underflow may give zeros, and the exact run has none.
        elif actual.dtype in WIDER:
            judge._plant = partial(plant_in_numbers, plant, before=before)
        else:
            judge._plant = lambda exact: as_numbers(wrong).reshape(exact.shape)
        if actual.dtype in WIDER or changed >= _FEW_ELEMENTS:
            for runs, share in _EARLY_REJECTIONS:
                judge._most_runs = runs
                comparison = judge.compare(planted)
                if comparison.margin <= 1 or int(comparison.wrong.sum()) > share * changed:
                    return comparison.margin > 1
        judge._most_runs = None
        return judge.compare(planted).margin > 1

    def _with_exact_run(
        self,
        step: int,
        name: str,
        by_noise: partial[Comparison],
        extra: torch.Tensor | float,
        slack: float,
    ) -> Comparison | None:
        """Ask about logic, and then about precision. None if the exact run cannot judge it."""
        comparison = by_noise(most_runs=0)
        exact = numbers_of(self._logic.exact.steps, step, name, comparison.expected)
        if exact is None or self._may_be_native(step, comparison, exact):
            return None
        logic_check, by_logic = self._compare_logic(step, comparison, extra)
        first, runs, bits = logic_check.exact, logic_check.runs, self._bits(name)
        exact = numbers_of(first.steps, step, name, comparison.expected)
        if by_logic is None or exact is None:
            return None
        diagnosis = Diagnosis(runs, step, name, exact)
        if by_logic.margin > 1:
            if self._effort is not Effort.DIAGNOSED:
                return by_logic
            return diagnosis.of_logic(by_logic, by_noise(), self._sizes)
        tolerance = tolerance_of(self._op, name)
        tolerance = replace(tolerance, scale=tolerance.scale * slack)
        check = PrecisionCheck(
            self.expectation,
            self._noise,
            runs,
            first,
            self._sizes,
            step,
            name,
            exact,
            bits,
            tolerance,
        )
        comparison = check.compare(
            comparison, partial(by_noise, most_runs=self._most_runs, logic_has_passed=True)
        )
        is_measured = comparison.is_measured or by_logic.is_measured
        if is_measured and max(self._margin, _NEAR) < comparison.margin <= 1:
            # The first rule that passes it may only just do so, though a later one has much room.
            comparison = min(comparison, by_noise(most_runs=1), key=lambda passed: passed.margin)
        comparison = replace(comparison, logic=by_logic, is_measured=is_measured)
        if comparison.margin > 1 and self._effort is Effort.DIAGNOSED:
            return diagnosis.of_rounding(comparison, bits, self._sizes)
        if comparison.margin <= 1 and self._warns_of_roundings and check.is_doubled(comparison):
            if found := diagnosis.avoidable_rounding(comparison, bits):
                message, source = found
                self.warnings.append(Finding(Kind.ROUNDING, message, name, source))
        return comparison

    def _may_be_native(self, step: int, comparison: Comparison, exact: torch.Tensor) -> bool:
        """Whether an input should have changed, and the exact run saw no write to it.

        Native code may have made that update, by too little to change a narrow float.
        """
        before = tensors(self.expectation.sample.steps[0]).get(comparison.name)
        if self.expectation.sample.case.resync:
            before = tensors(self.expectation.sample.steps[step - 1]).get(comparison.name)
        if before is None or before.dtype not in WIDER or self._logic.exact.has_launches:
            return False
        numbers = as_numbers(before.detach())
        return torch.equal(numbers, exact) and not torch.equal(numbers, comparison.expected)

    def _compare_logic(
        self, step: int, comparison: Comparison, extra: torch.Tensor | float
    ) -> tuple[LogicCheck, Comparison | None]:
        """Compare the two sides' runs in float64. Also return the check whose runs those were.

        Bit tricks are first taken for roundings. If that fails, they are run as they were written.
        """
        is_new = self._measured is not None and family(comparison.name) not in self._measured
        compare = partial(
            LogicCheck.compare,
            step=step,
            comparison=comparison,
            approximation=extra,
            least_runs=_MEASURING_RUNS if is_new and comparison.expected.any() else 0,
            most_runs=self._most_runs or RUNS_FOR_TIES,
            plant=self._plant,
        )
        check, by_logic = self._logic, compare(self._logic)
        if by_logic is not None and by_logic.margin > 1 and self._logic.has_restored:
            # What was taken for a rounding may be what the op means, as in a quantiser.
            literal = compare(self._literal_logic)
            if literal is not None and literal.margin <= 1:
                check, by_logic = self._literal_logic, literal
        if self._measured is not None and by_logic is not None:
            if by_logic.is_measured and by_logic.would_reject(0):
                self._measured.add(family(comparison.name))
        return check, by_logic

    @cached_property
    def _formats(self) -> set[str]:
        sample = self.expectation.sample
        dtypes = {
            sample.case.dtype,
            *(tensor.dtype for tensor in tensors(sample.steps[0]).values()),
        }
        return set(map(dtype_name, dtypes))

    def _bits(self, name: str) -> int:
        """The significant bits of the narrowest type that the op is expected to round to."""
        formats = ["float32", *self._formats, tolerance_of(self._op, name).precision]
        return min(SIGNIFICANT_BITS[format_] for format_ in formats if format_ in SIGNIFICANT_BITS)
