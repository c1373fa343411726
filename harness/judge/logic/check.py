"""Make the runs that the question of logic needs: each side's exact run, and its perturbed runs."""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Final

import torch

from kernelgauge.engines.core.bit_casts import BitCasts
from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.exact_runs import ExactRuns, input_floats
from kernelgauge.judge.logic.rule import compare_exact
from kernelgauge.judge.numerics import as_numbers, distance
from kernelgauge.judge.oracle.mode import Oracle
from kernelgauge.judge.oracle.outside import RoundedTable, TableFinder, rounded_tables
from kernelgauge.judge.oracle.rounders import Perturbation
from kernelgauge.judge.oracle.rounding import RoundingOracle
from kernelgauge.judge.oracle.shadows import WIDER
from kernelgauge.judge.outputs import Outputs, is_large, numbers_of
from kernelgauge.judge.runs import ExactRun, Expectation, JudgeRuns, NoExactRun
from kernelgauge.model.errors import DeclarationError

# A result that looks lossless may have lost a tiny term to float64's rounding, as 1 + 1e-20 has.
# So this run of each side perturbs every result, and its changes are scaled down to float64's size.
_FLOAT64_RUN: Final = 1
_FLOAT64_SHARE: Final = 2.0**-24
_DEEP_REFERENCE: Final = 200  # operators. Beyond that, the kernel's runs cost less, and come first


class LogicCheck:
    def __init__(
        self, expectation: Expectation, runs: JudgeRuns, *, is_literal: bool = False
    ) -> None:
        """With `is_literal`, neither side's bit tricks are taken for roundings."""
        self._expectation, self._is_literal = expectation, is_literal
        self.runs = ExactRuns(runs, expectation.sample, is_literal=is_literal)
        self._exact: ExactRun | None = None
        self._perturbed_oracles: dict[int, list[Outputs] | None] = {}

    @property
    def has_made_exact_run(self) -> bool:
        return self._exact is not None

    @property
    def exact(self) -> ExactRun:
        """The kernel's exact run, made on first use. Raises NoExactRun if there is none."""
        if self._exact is None:
            self._exact = self._make_exact_run()
        return self._exact

    def _make_exact_run(self) -> ExactRun:
        expectation = self._expectation
        if expectation.sample.case.dtype.to_real() == torch.float64:
            raise NoExactRun("it computes in float64 as it is")
        run = self.runs.first(expectation.oracle)
        if any(table.is_narrow for table in self.runs.tables):
            expectation.rerun(TableFinder(self.runs.tables))
            if any(table.unrounded is not None for table in self.runs.tables):
                return self.runs.audited()
        return run

    @cached_property
    def _oracle(self) -> list[Outputs]:
        expectation = self._expectation
        if self._is_literal and expectation.oracle.casts.has_restored:
            return expectation.rerun(Oracle(BitCasts(is_literal=True)))
        return expectation.in_float64

    @cached_property
    def _reference_tables(self) -> list[RoundedTable]:
        if not (ours := self._expectation.oracle.outside):
            return []
        theirs = self.exact.oracle.outside
        return rounded_tables(ours, theirs, input_floats(self._expectation.sample))

    @property
    def has_restored(self) -> bool:
        """Whether either side made a float of bits that was taken for a rounding."""
        return self.exact.oracle.casts.has_restored or self._expectation.oracle.casts.has_restored

    @property
    def is_incomplete(self) -> bool:
        """Whether the exact runs leave out some of the kernel, or keep a narrow rounding."""
        casts = self.exact.oracle.casts, self._expectation.oracle.casts
        tables = [*self.runs.tables, *self._reference_tables]
        return (
            self.runs.skips_compiled_code
            or any(side.keeps_narrow_rounding for side in casts)
            or any(table.is_narrow for table in tables)
        )

    def compare(
        self,
        step: int,
        comparison: Comparison,
        *,
        approximation: torch.Tensor | float,
        least_runs: int,
        most_runs: int,
        plant: Callable[[torch.Tensor], torch.Tensor] | None,
    ) -> Comparison | None:
        """Compare one output of the two runs in float64. None if rounding decides its shape.

        `comparison` has the output as the kernel really gave it.
        """
        name, expectation = comparison.name, self._expectation
        expected = as_numbers(self._oracle[step - 1].values[name])
        exact = numbers_of(self.exact.steps, step, name, expected)
        if exact is None or expected.shape != comparison.expected.shape:
            return None
        dtype = expectation.in_float64[step - 1].live[name].dtype.to_real()
        changes = partial(self._changes, step, name, _FLOAT64_SHARE if dtype in WIDER else 0.0)
        sides = changes(expected, of_kernel=False), changes(exact, of_kernel=True)
        if expectation.oracle.operators > _DEEP_REFERENCE:
            sides = sides[1], sides[0]
        own = numbers_of(expectation.reference, step, name, expected)
        return compare_exact(
            name,
            dtype,
            plant(exact) if plant else exact,
            expected,
            sides,
            as_they_are=(comparison.actual, expected if own is None else own),
            approximation=approximation,
            least_runs=least_runs,
            most_runs=most_runs,
        )

    def _changes(
        self, step: int, name: str, float64_share: float, before: torch.Tensor, of_kernel: bool
    ) -> Iterator[torch.Tensor]:
        """How far each perturbed run of one side moves each element from where it was `before`."""
        first_seed = self._expectation.sample.case.seed + (1 if of_kernel else 0)
        for index in itertools.count():
            seed = first_seed + 2 * index
            perturbation = Perturbation(seed, spares_lossless=index != _FLOAT64_RUN)
            if of_kernel:
                run = self.runs.repeat(index, perturbation)
                steps = run.steps if run else None
            else:
                steps = self._perturbed_oracle(index, perturbation)
            values = numbers_of(steps, step, name, before) if steps else None
            change = distance(before if values is None else values, before)
            if index == _FLOAT64_RUN:
                change = (change * float64_share).nan_to_num_(0, torch.inf)
            yield change

    def _perturbed_oracle(self, index: int, perturbation: Perturbation) -> list[Outputs] | None:
        if index not in self._perturbed_oracles:
            if is_large(self._expectation.in_float64):
                self._perturbed_oracles.clear()
            oracle = RoundingOracle(
                BitCasts(perturbation, self._is_literal), self._reference_tables
            )
            try:
                self._perturbed_oracles[index] = self._expectation.rerun(oracle)
            except DeclarationError:  # the errors tripped an assertion of the reference's
                self._perturbed_oracles[index] = None
        return self._perturbed_oracles[index]
