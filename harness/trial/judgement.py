"""Put the two questions to each output of a sample: is its logic right, and is it precise?"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum
from functools import cached_property, partial
from typing import Final

import torch

from kernelgauge import bridge
from kernelgauge.generate.copies import tensors
from kernelgauge.judge import accumulation, logic
from kernelgauge.judge.allowance import as_numbers, distance
from kernelgauge.judge.compare import Comparison
from kernelgauge.judge.planted import Plant, plant_in, plant_in_numbers
from kernelgauge.judge.shadows import WIDER
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op, dtype_name
from kernelgauge.model.rounding import SIGNIFICANT_BITS
from kernelgauge.trial.bias_check import BiasCheck
from kernelgauge.trial.diagnosis import Diagnosis
from kernelgauge.trial.emulated_twin import EmulatedTwin, Judge
from kernelgauge.trial.evidence import Evidence, family
from kernelgauge.trial.exact import NoExactRun
from kernelgauge.trial.expectation import Expectation, tolerance_of
from kernelgauge.trial.fresh_run import fresh_run
from kernelgauge.trial.logic_check import LogicCheck
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.precision_check import PrecisionCheck
from kernelgauge.trial.result_sizes import ResultSizes
from kernelgauge.trial.sides import Outputs, numbers_of

_SKIPS_COMPILED_CODE: Final = (
    "the exact run is of the function as it was written, so only the noise allowance and the test "
    "of bias judge the code that torch.compile generated"
)
_HASTY_RUNS: Final = 4
_NEAR: Final = 0.5  # a margin above this is worked out with more care before it is reported
_MEASURING_RUNS: Final = 4  # that a pass makes once, to learn how sharp it is
# A planted error is rejected after that many runs if over this share of its elements is still
# wrong. Each run explains half of the near ties, so they cannot leave as many.
_EARLY_REJECTIONS: Final = ((2, 0.75), (4, 0.45))
_FEW_ELEMENTS: Final = 256  # among so few integers, those shares are a matter of chance


class Effort(Enum):
    HASTY = "a failure may be a near tie: for shrinking, whose outcome is judged again"
    SURE = "a failure is sure"
    DIAGNOSED = "a failure is also traced to its source line"


class Judgement:
    def __init__(
        self,
        op: Op,
        expectation: Expectation,
        platform: Platform,
        key: str,
        effort: Effort,
        so_far: Evidence | None,
    ) -> None:
        """With the search's evidence `so_far`, margins and sharpness are worked out as needed."""
        self._op, self._platform, self._key, self._effort = op, platform, key, effort
        self.expectation = expectation
        self._logic = LogicCheck(op, expectation, platform, key)
        self._literal_logic = LogicCheck(op, expectation, platform, key, is_literal=True)
        self._sizes = ResultSizes(op, expectation, platform.device)
        self._most_runs = _HASTY_RUNS if effort is Effort.HASTY else None
        self._margin = so_far.margin if so_far else 1.0
        self._measured = set(so_far.sharpness) if so_far else None
        # A search weighs the roundings once, on the ragged case of plain values that opens it.
        case = expectation.sample.case
        self._weighs_roundings = so_far is not None and case.first_call and len(case.specs) == 1
        self.no_exact_run: str | None = None  # why, as a clause
        self.warnings: list[Finding] = []
        self._remarks: list[str] = []
        self._plant: Callable[[torch.Tensor], torch.Tensor] | None = None  # for the exact run

    @property
    def notes(self) -> list[str]:
        if self.no_exact_run is None and self._logic.runs.skips_compiled_code:
            return [_SKIPS_COMPILED_CODE, *self._remarks]
        is_left_to_emulator = self._platform.is_hardware and not self._platform.emulation.mirrors
        if self.no_exact_run is None or is_left_to_emulator:
            return self._remarks
        note = (
            f"no exact run, so the noise allowance and the test of bias decide: {self.no_exact_run}"
        )
        return [note, *self._remarks]

    @property
    def has_exact_run(self) -> bool:
        """Whether one was made that shows that torch and Triton alone computed the outputs."""
        was_made = "exact" in vars(self._logic) and self.no_exact_run is None
        return was_made and not self._logic.runs.skips_compiled_code

    @property
    def may_run_native_code(self) -> bool:
        return self._logic.runs.may_run_native_code

    @cached_property
    def _fresh_calls(self) -> list[list[Outputs]]:
        """With the card's sums in the products, and with sums as good as their type allows."""
        platforms = (self._platform, self._platform.emulating(ideal_dot=True))
        try:
            return [fresh_run(self._op, self.expectation.sample, one)[0] for one in platforms]
        except Exception:  # then it is judged as it is
            return []

    @cached_property
    def _twin(self) -> EmulatedTwin:
        def judge_of(expectation: Expectation, platform: Platform) -> Judge:
            return Judgement(self._op, expectation, platform, self._key, self._effort, None).compare

        return EmulatedTwin(self._op, self.expectation, self._platform, judge_of)

    def compare(
        self,
        step: int,
        name: str,
        actual: torch.Tensor,
        slack: float,
        launches: Sequence[bridge.Launch] = (),
    ) -> Comparison:
        """`launches` are those that gave `actual`."""
        lines = {line for launch in launches for line in launch.modelled_dots}
        calls = (tensors(steps[step - 1].values) for steps in (self._fresh_calls if lines else ()))
        if len(fresh := [one[name] for one in calls if name in one]) == 2:
            judged = self.compare(step, name, accumulation.with_ideal_sums(actual, *fresh), slack)
            widened, is_largest = accumulation.allowing(judged, actual)
            if is_largest:
                self._remarks.append(accumulation.warning(lines, self._platform.gpu))
            return widened
        extra = self._sizes.approximation(step, name)
        by_noise = partial(
            self.expectation.compare,
            step,
            name,
            actual,
            self._margin,
            slack,
            extra=extra,
            usual_size=partial(self._sizes.plain, step, name),
        )
        comparison = None
        if self.no_exact_run is None and name not in self.expectation.exact[step - 1].arrays:
            try:
                comparison = self._with_exact_run(step, name, by_noise, extra, slack)
            except NoExactRun as reason:
                self.no_exact_run = str(reason)
        needs_bias_test = comparison is None or self._logic.is_blunt
        comparison = comparison or by_noise(most_runs=self._most_runs)
        if needs_bias_test and comparison.margin <= 1 and comparison.dtype in WIDER:
            check = BiasCheck(self._op, self.expectation, self._platform, self._key)
            comparison = check.failure(step, comparison, self._bits(name), slack) or comparison
        if comparison.margin > 1 and launches and self._platform.is_hardware:
            comparison = self._twin.reviewing(comparison, step, slack)
        if comparison.margin <= 1 and comparison.is_measured:
            self._margin = max(self._margin, comparison.margin)
        return comparison

    @cached_property
    def _for_planted_errors(self) -> "Judgement":
        """It shares this one's runs, and leaves its margin and its notes alone."""
        judge = copy.copy(self)
        judge._effort, judge._margin, judge._measured, judge._remarks = Effort.SURE, 1.0, None, []
        judge._weighs_roundings = False
        return judge

    def rejects(
        self,
        step: int,
        name: str,
        actual: torch.Tensor,
        slack: float,
        launches: Sequence[bridge.Launch],
        planted: tuple[Plant, torch.Tensor | None],
    ) -> bool:
        """Whether a kernel would fail if it gave `actual` with that error, in its exact run too.

        `planted` has the error, and what a mutated input held before the call.
        """
        plant, before = planted
        wrong = plant_in(plant, actual, before)
        changed = int(distance(as_numbers(wrong), as_numbers(actual)).count_nonzero())
        judge = self._for_planted_errors
        if plant is Plant.ZEROS and tolerance_of(self._op, name).scale > 1:
            judge._plant = None  # an underflow may give zeros, and the exact run has none
        elif actual.dtype in WIDER:
            judge._plant = partial(plant_in_numbers, plant, before=before)
        else:
            judge._plant = lambda exact: as_numbers(wrong).reshape(exact.shape)
        if actual.dtype in WIDER or changed >= _FEW_ELEMENTS:
            for runs, share in _EARLY_REJECTIONS:
                judge._most_runs = runs
                seen = judge.compare(step, name, wrong, slack, launches)
                if seen.margin <= 1 or int(seen.wrong.sum()) > share * changed:
                    return seen.margin > 1
        judge._most_runs = None
        return judge.compare(step, name, wrong, slack, launches).margin > 1

    def _with_exact_run(
        self,
        step: int,
        name: str,
        by_noise: partial[Comparison],
        extra: torch.Tensor | float,
        slack: float,
    ) -> Comparison | None:
        seen = by_noise(most_runs=0)
        exact = numbers_of(self._logic.exact.steps, step, name, seen.expected)
        if exact is None or self._may_be_native(step, seen, exact):
            return None
        logic_check, by_logic = self._compare_logic(step, seen, extra)
        first, runs, bits = logic_check.exact, logic_check.runs, self._bits(name)
        exact = numbers_of(first.steps, step, name, seen.expected)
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
            self.expectation, runs, first, self._sizes, step, name, exact, bits, tolerance
        )
        seen = check.compare(
            seen, partial(by_noise, most_runs=self._most_runs, logic_has_passed=True)
        )
        is_measured = seen.is_measured or by_logic.is_measured
        if is_measured and max(self._margin, _NEAR) < seen.margin <= 1:
            # The first rule that passes it may only just do so, though a later one has much room.
            seen = min(seen, by_noise(most_runs=1), key=lambda passed: passed.margin)
        seen = replace(seen, logic=by_logic, is_measured=is_measured)
        if seen.margin > 1 and self._effort is Effort.DIAGNOSED:
            return diagnosis.of_rounding(seen, bits, self._sizes)
        if seen.margin <= 1 and self._weighs_roundings and check.is_doubled(seen):
            if found := diagnosis.avoidable_rounding(seen, bits):
                message, source = found
                self.warnings.append(Finding(Kind.ROUNDING, message, name, source))
        return seen

    def _may_be_native(self, step: int, seen: Comparison, exact: torch.Tensor) -> bool:
        """Whether nothing that the exact run can see wrote to an input that should have changed.

        Native code leaves no trace if its update is too small to change a narrow float.
        """
        before = tensors(self.expectation.sample.steps[0]).get(seen.name)
        if self.expectation.sample.case.resync:
            before = tensors(self.expectation.sample.steps[step - 1]).get(seen.name)
        if before is None or before.dtype not in WIDER or self._logic.exact.has_launches:
            return False
        numbers = as_numbers(before.detach())
        return torch.equal(numbers, exact) and not torch.equal(numbers, seen.expected)

    def _compare_logic(
        self, step: int, seen: Comparison, extra: torch.Tensor | float
    ) -> tuple[LogicCheck, Comparison | None]:
        """The comparison, and the reading of the bit tricks under which it was made."""
        is_new = self._measured is not None and family(seen.name) not in self._measured
        compare = partial(
            LogicCheck.compare,
            step=step,
            seen=seen,
            approximation=extra,
            least_runs=_MEASURING_RUNS if is_new and seen.expected.any() else 0,
            most_runs=self._most_runs or logic.RUNS_FOR_TIES,
            plant=self._plant,
        )
        check, comparison = self._logic, compare(self._logic)
        if comparison is not None and comparison.margin > 1 and self._logic.has_restored:
            # What was taken for a rounding may be what the op means, as in a quantiser.
            literal = compare(self._literal_logic)
            if literal is not None and literal.margin <= 1:
                check, comparison = self._literal_logic, literal
        if self._measured is not None and comparison is not None:
            if comparison.is_measured and comparison.would_reject(0):
                self._measured.add(family(seen.name))
        return check, comparison

    @cached_property
    def _formats(self) -> set[str]:
        sample = self.expectation.sample
        dtypes = {sample.case.dtype, *(one.dtype for one in tensors(sample.steps[0]).values())}
        return set(map(dtype_name, dtypes))

    def _bits(self, name: str) -> int:
        """The significant bits of the narrowest type that the op may round to with no remark."""
        formats = ["float32", *self._formats, tolerance_of(self._op, name).precision]
        return min(SIGNIFICANT_BITS[one] for one in formats if one in SIGNIFICANT_BITS)
