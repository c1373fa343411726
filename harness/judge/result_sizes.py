"""How large each output usually is. An output that has cancelled is judged against that."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Final

import torch

from kernelgauge.generate.copies import tensors
from kernelgauge.judge.numerics import as_numbers, rms
from kernelgauge.judge.runs import Expectation, JudgeRuns
from kernelgauge.judge.tolerance import tolerance_of
from kernelgauge.model.case import PLAIN, Case
from kernelgauge.model.op import Op
from kernelgauge.model.tree import GRAD

# The RMS of fewer elements may be small by chance, so it is taken over further cases.
_ENOUGH_ELEMENTS: Final = 32
_MOST_PLAIN_CASES: Final = 8


class ResultSizes:
    def __init__(self, op: Op, expectation: Expectation, runs: JudgeRuns) -> None:
        self._op, self._expectation, self._runs = op, expectation, runs
        self._plain_cases: list[Expectation] = []

    @cached_property
    def _with_random_upstream(self) -> Expectation:
        sample = self._expectation.sample
        if sample.case.upstream == (PLAIN,):
            return self._expectation
        plain = replace(sample, case=replace(sample.case, upstream=(PLAIN,)), upstream={})
        return self._runs.reference(plain)

    def usual(self, step: int, name: str) -> float:
        """The RMS that a gradient would have if nothing cancelled in it: the larger of two sizes.

        One is its own with a random upstream gradient, since a constant one cancels all of a
        softmax's. The other is that at which scaling the input would move the loss by its own size.
        An input of zeros has no scale, and is given that of normal values. A result has 0.
        """
        oracle = self._expectation.in_float64[step - 1]
        if name not in oracle.gradients:
            return 0.0
        own = rms(as_numbers(self._with_random_upstream.in_float64[step - 1].values[name]))
        given = tensors(self._expectation.sample.steps[step - 1]).get(name.removesuffix(GRAD))
        if given is None:
            return own
        terms = (
            as_numbers(oracle.values[at]) * as_numbers(grad) for at, grad in oracle.upstream.items()
        )
        loss = math.hypot(*(rms(term) * math.sqrt(term.numel()) for term in terms if term.numel()))
        norm = float(as_numbers(given.detach()).norm())
        return max(own, loss / (norm or math.sqrt(given.numel())))

    def _plain_values(self, index: int, step: int, name: str) -> torch.Tensor:
        if index == len(self._plain_cases):
            case = self._expectation.sample.case
            plain = Case(case.params, case.dtype, (case.seed + index) % (1 << 32))
            self._plain_cases.append(self._runs.reference(self._runs.build(plain)))
        values = self._plain_cases[index].in_float64[step - 1].values.get(name)
        if not isinstance(values, torch.Tensor):
            return torch.zeros(1, dtype=torch.float64)
        return as_numbers(values).double().flatten()

    def plain(self, step: int, name: str) -> float:
        """The output's RMS on normal inputs of the same sizes."""
        return rms(self._plain_values(0, step, name))

    def approximation_unit(self, step: int, name: str) -> torch.Tensor:
        """What `approximates` is relative to, for each element.

        That is at least the output's RMS on normal inputs, since an approximation's error does not
        shrink where the function vanishes, as in GELU's tail.
        """
        expected = as_numbers(self._expectation.in_float64[step - 1].values[name]).double()
        count = min(math.ceil(_ENOUGH_ELEMENTS / max(expected.numel(), 1)), _MOST_PLAIN_CASES)
        plain = max(rms(self._plain_values(index, step, name)) for index in range(count))
        return expected.abs().nan_to_num_(0, 0).clamp_(min=max(rms(expected), plain))

    def approximation(self, step: int, name: str) -> torch.Tensor | float:
        """The room that the declaration's `approximates` gives each element."""
        share = tolerance_of(self._op, name).approximates
        return self.approximation_unit(step, name).mul_(share) if share else 0.0
