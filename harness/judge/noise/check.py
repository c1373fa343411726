"""Hold an output to the noise allowance, with as few noisy runs as it takes to be sure."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Final

import torch

from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.noise.allowance import allowance, noise_by_element, without_sure_digits
from kernelgauge.judge.noise.compare import compare
from kernelgauge.judge.noise.draw import Draw
from kernelgauge.judge.noise.noisy_runs import NoisyRuns
from kernelgauge.judge.noise.oracle import NoisyOracle
from kernelgauge.judge.numerics import as_numbers, coarseness, rms, ulp
from kernelgauge.judge.oracle.shadows import WIDER
from kernelgauge.judge.outputs import Outputs, numbers_of
from kernelgauge.judge.runs import Expectation
from kernelgauge.judge.tolerance import tolerance_of
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.op import Op

# Noisy runs, and the margin above which that many are not enough. One run clears most results;
# only a verdict of "wrong" needs many. The last round is for what rare events may explain.
_ROUNDS: Final = ((1, 0.5), (4, 0.75), (16, 1.0), (64, 1.0))
_SURE_RUNS: Final = 16
_FEW_WRONG: Final = 0.01
_NOISY: Final = 0.05  # of a result's size: more than a few exaggerated roundings to bfloat16 make


def noisy_run(
    expectation: Expectation, precision: str | None, for_integers: bool, index: int
) -> list[Outputs]:
    """The reference's noisy run of that index. It is empty if the noise made it raise."""
    # Real rounding can leave a row exactly constant, and a norm's gradient then explodes.
    # Exaggerated errors never do, so some of the last runs have errors of the real size.
    case, true_size = expectation.sample.case, index >= _SURE_RUNS and index % 2 == 0
    draw = Draw(
        case.seed + index, case.dtype, precision, true_size=true_size, spares_lossless=for_integers
    )
    return expectation.noisy_run(NoisyOracle(draw), index)


class NoiseCheck:
    """The noisy runs of one sample are made as they are needed, and shared by its outputs."""

    def __init__(self, op: Op, expectation: Expectation) -> None:
        self._op, self._expectation, self._oracle = op, expectation, expectation.in_float64
        self._noisy: dict[tuple[str | None, bool], NoisyRuns] = {}

    def _noisy_runs(self, step: int, name: str) -> NoisyRuns:
        is_discrete = self._oracle[step - 1].live[name].dtype not in WIDER
        key = tolerance_of(self._op, name).precision, is_discrete
        if key not in self._noisy:
            make = partial(noisy_run, self._expectation, *key)
            self._noisy[key] = NoisyRuns(make, self._oracle, [0, *dict(_ROUNDS)])
        return self._noisy[key]

    def noise_by_element(self, step: int, name: str) -> Iterator[torch.Tensor]:
        """What the noise allows each element on its own, from ever more runs."""
        expected = as_numbers(self._oracle[step - 1].values[name])
        for count, _ in _ROUNDS:
            if count <= _SURE_RUNS:
                spread = self._noisy_runs(step, name).spread(step, name, count)
                yield noise_by_element(expected, spread)

    def compare(
        self,
        step: int,
        name: str,
        actual: torch.Tensor,
        largest_margin: float,
        slack: float = 1.0,
        *,
        usual_size: Callable[[], float],
        extra: torch.Tensor | float = 0.0,
        most_runs: int | None = None,
        logic_has_passed: bool = False,
    ) -> Comparison:
        """Compare `actual` with the oracle, with more noisy runs for as long as it is in doubt.

        `slack` multiplies the allowance, and `extra` is added to it. A result in a coarser dtype
        than the reference's may also be off by the rounding to that dtype. A margin that may exceed
        the `largest_margin` so far gets more runs. With `most_runs`, a failure is not sure.
        """
        at, tolerance = step - 1, tolerance_of(self._op, name)
        dtype, own_dtype = self._oracle[at].live[name].dtype.to_real(), actual.dtype.to_real()
        expected = as_numbers(self._oracle[at].values[name])
        actual = as_numbers(actual).to(expected.device).reshape(expected.shape)
        is_coarser = coarseness(own_dtype, dtype) > 1

        own = numbers_of(self._expectation.reference, step, name, expected)
        rounds = [(0, 1.0)] if most_runs == 0 else _ROUNDS
        for count, enough in rounds:
            noisy = self._noisy_runs(step, name).spread(step, name, count)
            room = allowance(expected, dtype, own, noisy, tolerance.scale * slack)
            if is_coarser:
                room = replace(room, width=room.width + ulp(expected, own_dtype))
            room = replace(room, width=room.width + extra)
            held_to = partial(
                compare,
                name,
                own_dtype if is_coarser else dtype,
                actual,
                expected,
                overflows=noisy.overflowed,
                logic_has_passed=logic_has_passed,
            )
            comparison = held_to(room)
            if comparison.margin > enough and (
                wider := without_sure_digits(room, expected, usual_size)
            ):
                comparison = held_to(wider)
            if comparison.margin <= (min(enough, largest_margin) if count == 1 else enough):
                break
            if most_runs is not None and count >= most_runs:
                break
            if count == _SURE_RUNS and not _may_be_a_rare_event(comparison, room.noise):
                break
        if comparison.margin > 1 and most_runs is None and self._expectation.has_given_up_noise():
            raise Unsupported(
                f"rounding may explain the error in {name}, but the noisy runs that would tell "
                "keep tripping a device assert in the reference"
            )
        return replace(comparison, is_measured=count > 0)


def _may_be_a_rare_event(comparison: Comparison, noise: float) -> bool:
    """Whether more runs may explain it: by a near tie that flips, or by an amplified outlier."""
    wrong = comparison.wrong
    if comparison.dtype not in WIDER or int(wrong.sum()) <= _FEW_WRONG * wrong.numel():
        return True
    return noise > _NOISY * rms(comparison.expected)
