"""Put the two questions to each output of a sample: is its logic right, and is it precise?"""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import Enum
from functools import cached_property, partial
from typing import Final

import torch

from kernelgauge import bridge
from kernelgauge.generate.build import build_sample
from kernelgauge.generate.copies import tensors
from kernelgauge.judge import accumulation, logic
from kernelgauge.judge.allowance import as_numbers, distance
from kernelgauge.judge.compare import Comparison
from kernelgauge.judge.oracle import WIDER
from kernelgauge.judge.planted import Plant, plant_in, plant_in_numbers
from kernelgauge.judge.precision import Errors, Roundings, rms
from kernelgauge.judge.rounders import Perturbation
from kernelgauge.judge.sited import SitedOracle
from kernelgauge.model.case import PLAIN, Case
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.op import Op, dtype_name
from kernelgauge.model.rounding import SIGNIFICANT_BITS
from kernelgauge.model.tree import GRAD
from kernelgauge.runner.trial.diagnosis import Diagnosis
from kernelgauge.runner.trial.emulated_twin import EmulatedTwin, Judge
from kernelgauge.runner.trial.evidence import Evidence, family
from kernelgauge.runner.trial.exact import ExactRuns, NoExactRun, WideRun
from kernelgauge.runner.trial.expectation import Expectation, tolerance_of
from kernelgauge.runner.trial.fresh_run import fresh_run
from kernelgauge.runner.trial.platform import Platform
from kernelgauge.runner.trial.sides import Outputs, is_large, numbers_of

_HASTY_RUNS: Final = 4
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
        self._runs = ExactRuns(op, expectation.sample, platform, key)
        self._perturbed_oracles: dict[int, list[Outputs] | None] = {}
        self._most_runs = _HASTY_RUNS if effort is Effort.HASTY else None
        self._margin = so_far.margin if so_far else 1.0
        self._measured = set(so_far.sharpness) if so_far else None
        self.no_exact_run: str | None = None  # why, as a clause
        self._warnings: list[str] = []
        self._plant: Callable[[torch.Tensor], torch.Tensor] | None = None  # for the exact run

    @property
    def notes(self) -> list[str]:
        note = f"no exact run, so only the noise allowance holds: {self.no_exact_run}"
        return [note] * bool(self.no_exact_run) + self._warnings

    @property
    def has_exact_run(self) -> bool:
        """Whether one was made. It shows that torch and Triton alone computed the outputs."""
        return "_exact" in vars(self) and self.no_exact_run is None

    @property
    def may_run_native_code(self) -> bool:
        return self._runs.may_run_native_code

    @cached_property
    def _exact(self) -> WideRun:
        if self.expectation.sample.case.dtype.to_real() == torch.float64:
            raise NoExactRun("it computes in float64 as it is")
        return self._runs.first(self.expectation.oracle)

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

        return EmulatedTwin(self._op, self.expectation, self._platform.gpu, judge_of)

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
            self._warnings += [accumulation.warning(lines, self._platform.gpu)] * is_largest
            return widened
        extra = self._approximation(step, name)
        by_noise = partial(
            self.expectation.compare,
            step,
            name,
            actual,
            self._margin,
            slack,
            extra=extra,
            usual_size=partial(self._plain_size, step, name),
        )
        comparison = None
        if self.no_exact_run is None and name not in self.expectation.exact[step - 1].arrays:
            try:
                comparison = self._with_exact_run(step, name, by_noise, extra)
            except NoExactRun as reason:
                self.no_exact_run = str(reason)
        comparison = comparison or by_noise(most_runs=self._most_runs)
        if comparison.margin > 1 and launches and self._platform.is_hardware:
            comparison = self._twin.reviewing(comparison, step, slack)
        if comparison.margin <= 1 and comparison.is_measured:
            self._margin = max(self._margin, comparison.margin)
        return comparison

    @cached_property
    def _for_planted_errors(self) -> "Judgement":
        """It shares this one's runs, and leaves its margin and its notes alone."""
        judge = copy.copy(self)
        judge._effort, judge._margin, judge._measured, judge._warnings = Effort.SURE, 1.0, None, []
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
        if actual.dtype in WIDER:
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
        self, step: int, name: str, by_noise: partial[Comparison], extra: torch.Tensor | float
    ) -> Comparison | None:
        steps, seen = self._exact.steps, by_noise(most_runs=0)
        if (exact := numbers_of(steps, step, name, seen.expected)) is None:
            return None  # rounding decides its shape
        diagnosis = Diagnosis(self._runs, step, name, exact)
        diagnosed = self._effort is Effort.DIAGNOSED
        by_logic = None
        if tolerance_of(self._op, name).scale <= 1:  # more may stand for a difference in logic too
            by_logic = self._logic(step, name, seen, exact, extra)
            if by_logic.margin > 1:
                return diagnosis.of_logic(by_logic, by_noise()) if diagnosed else by_logic
        # An error that is hardly above the reference's own passes with no noisy run.
        if seen.margin > 1 or by_logic is None or by_logic.is_measured:
            seen = by_noise(most_runs=1)
        seen = replace(self._precision(step, name, seen, exact, by_noise), logic=by_logic)
        if seen.margin > 1 and diagnosed:
            return diagnosis.of_rounding(seen, self._bits(name))
        return seen

    def _logic(
        self,
        step: int,
        name: str,
        seen: Comparison,
        exact: torch.Tensor,
        extra: torch.Tensor | float,
    ) -> Comparison:
        expected = seen.expected
        is_new = self._measured is not None and family(name) not in self._measured
        own = numbers_of(self.expectation.reference, step, name, expected)
        comparison = logic.compare_exact(
            name,
            self.expectation.exact[step - 1].live[name].dtype.to_real(),
            self._plant(exact) if self._plant else exact,
            expected,
            (self._changes(step, name, expected, False), self._changes(step, name, exact, True)),
            as_they_are=(seen.actual, expected if own is None else own),
            approximation=extra,
            least_runs=_MEASURING_RUNS if is_new and expected.any() else 0,
            most_runs=self._most_runs or logic.RUNS_FOR_TIES,
        )
        if self._measured is not None and comparison.is_measured and comparison.would_reject(0):
            self._measured.add(family(name))
        return comparison

    def _precision(
        self,
        step: int,
        name: str,
        seen: Comparison,
        exact: torch.Tensor,
        by_noise: partial[Comparison],
    ) -> Comparison:
        """Ordinary roundings are tried early, since they cost fewer runs than the whole noise."""
        tolerance, is_float = tolerance_of(self._op, name), seen.dtype in WIDER
        errors = partial(self._errors, step, name, exact=exact)
        may_excuse = is_float and tolerance.scale >= 1
        if seen.margin > 1 and may_excuse and (passed := errors(seen).as_ordinary()):
            return passed
        if seen.margin > 0.5 and seen.is_measured:  # one noisy run is too few to say
            seen = by_noise(most_runs=self._most_runs)
            if seen.margin > 1 and may_excuse and (passed := errors(seen).as_ordinary()):
                return passed
        if seen.margin <= 1 and is_float and tolerance.scale <= 1 and not tolerance.precision:
            return self._narrow_sum(step, name, seen, exact) or seen
        return seen

    def _changes(
        self, step: int, name: str, before: torch.Tensor, of_kernel: bool
    ) -> Iterator[torch.Tensor]:
        """How far each perturbed run of one side moves each element from where it was `before`."""
        seed = self.expectation.sample.case.seed
        for index in itertools.count(int(of_kernel), 2):
            if of_kernel:
                run = self._runs.repeat(index, Perturbation(seed + index))
                steps = run.steps if run else None
            else:
                steps = self._perturbed_oracle(index)
            values = numbers_of(steps, step, name, before) if steps else None
            yield distance(before if values is None else values, before)

    def _perturbed_oracle(self, index: int) -> list[Outputs] | None:
        if index not in self._perturbed_oracles:
            if is_large(self.expectation.exact):
                self._perturbed_oracles.clear()
            oracle = SitedOracle(Perturbation(self.expectation.sample.case.seed + index))
            try:
                self._perturbed_oracles[index] = self.expectation.run(oracle)
            except DeclarationError:  # the errors tripped an assertion of the reference's
                self._perturbed_oracles[index] = None
        return self._perturbed_oracles[index]

    @cached_property
    def _formats(self) -> set[str]:
        sample = self.expectation.sample
        dtypes = {sample.case.dtype, *(one.dtype for one in tensors(sample.steps[0]).values())}
        return set(map(dtype_name, dtypes))

    def _bits(self, name: str) -> int:
        """The significant bits of the narrowest type that the op may round to with no remark."""
        formats = ["float32", *self._formats, tolerance_of(self._op, name).precision]
        return min(SIGNIFICANT_BITS[one] for one in formats if one in SIGNIFICANT_BITS)

    def _errors(self, step: int, name: str, seen: Comparison, exact: torch.Tensor) -> Errors:
        def with_only(roundings: Roundings, sample: int) -> torch.Tensor:
            run = self._runs.repeat((roundings, sample), roundings.rounder(sample or None))
            values = numbers_of(run.steps, step, name, exact) if run else None
            return distance(exact if values is None else values, exact)

        inputs = tensors(self.expectation.sample.steps[step - 1]).values()
        floats = [one.dtype.to_real() for one in inputs if one.dtype in WIDER]
        return Errors(
            seen,
            self._bits(name),
            with_only,
            partial(self._usual_size, step, name),
            partial(self._plain_size, step, name),
            min(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64),
        )

    def _narrow_sum(
        self, step: int, name: str, seen: Comparison, exact: torch.Tensor
    ) -> Comparison | None:
        if all(map(Roundings("ordinary", self._bits(name)), self._exact.hooks.sites)):
            return None
        if (own := numbers_of(self.expectation.reference, step, name, exact)) is None:
            return None
        errors = self._errors(step, name, replace(seen, expected=exact), exact)
        return errors.narrow_sum(distance(own, seen.expected))

    @cached_property
    def _with_random_upstream(self) -> Expectation:
        sample = self.expectation.sample
        if sample.case.upstream == (PLAIN,):
            return self.expectation
        plain = replace(sample, case=replace(sample.case, upstream=(PLAIN,)), upstream={})
        return Expectation(self._op, plain, self._platform.device)

    def _usual_size(self, step: int, name: str) -> float:
        """The RMS that a gradient would have if nothing cancelled in it: the larger of two sizes.

        One is its own with a random upstream gradient, since a constant one cancels all of a
        softmax's. The other is that at which scaling the input would move the loss by its own size.
        An input of zeros has no scale, and is given that of normal values.
        """
        oracle = self.expectation.exact[step - 1]
        if name not in oracle.gradients:
            return 0.0
        own = rms(as_numbers(self._with_random_upstream.exact[step - 1].values[name]))
        given = tensors(self.expectation.sample.steps[step - 1]).get(name.removesuffix(GRAD))
        if given is None:
            return own
        terms = (
            as_numbers(oracle.values[at]) * as_numbers(grad) for at, grad in oracle.upstream.items()
        )
        loss = math.hypot(*(rms(one) * math.sqrt(one.numel()) for one in terms if one.numel()))
        norm = float(as_numbers(given.detach()).norm())
        return max(own, loss / (norm or math.sqrt(given.numel())))

    @cached_property
    def _typical(self) -> Expectation:
        case, device = self.expectation.sample.case, self._platform.device
        sample = build_sample(self._op, Case(case.params, case.dtype, case.seed), device)
        return Expectation(self._op, sample, device)

    def _plain_size(self, step: int, name: str) -> float:
        """The result's RMS on normal inputs of the same sizes."""
        values = self._typical.exact[step - 1].values.get(name)
        return rms(as_numbers(values).double()) if isinstance(values, torch.Tensor) else 0.0

    def _approximation(self, step: int, name: str) -> torch.Tensor | float:
        """`approximates` is relative to the result's size, and at least to that on normal inputs.

        An approximation's error does not shrink where the function vanishes, as in GELU's tail.
        """
        if not (share := tolerance_of(self._op, name).approximates):
            return 0.0
        expected = as_numbers(self.expectation.exact[step - 1].values[name]).double()
        size = max(rms(expected), self._plain_size(step, name))
        return expected.abs().nan_to_num_(0, 0).clamp_(min=size).mul_(share)
