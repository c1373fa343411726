"""What the reference says of a sample, and how much room it leaves."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Final

import torch

from kernelgauge.bridge.torch.dispatch.value_checks import raising_as_on_a_cpu
from kernelgauge.generate.copies import dress_like, map_tensors, private_copy, tensors
from kernelgauge.generate.float4 import FLOAT4
from kernelgauge.judge.allowance import (
    allowance,
    as_numbers,
    epsilon,
    noise_by_element,
    ulp,
    without_sure_digits,
)
from kernelgauge.judge.compare import Comparison, compare
from kernelgauge.judge.noise.draw import Draw
from kernelgauge.judge.noise.oracle import NoisyOracle
from kernelgauge.judge.oracle import Oracle, QuickProducts
from kernelgauge.judge.precision import rms
from kernelgauge.judge.shadows import WIDER
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import (
    DeclarationError,
    NoMemory,
    Unsupported,
    describe,
    is_out_of_memory,
)
from kernelgauge.model.op import Op, format_params
from kernelgauge.model.options import Tolerance
from kernelgauge.model.tree import names_output
from kernelgauge.trial.lost_context import (
    is_context_lost,
    losses_to,
    outliving_asserts,
    require_context,
)
from kernelgauge.trial.noisy_runs import NoisyRuns
from kernelgauge.trial.sides import Outputs, Side, carry, numbers_of

# Noisy runs, and the margin above which that many are not enough. One run clears most results;
# only a verdict of "wrong" needs many. The last round is for what rare events may explain.
_ROUNDS: Final = ((1, 0.5), (4, 0.75), (16, 1.0), (64, 1.0))
_SURE_RUNS: Final = 16
_FEW_WRONG: Final = 0.01
_NOISY: Final = 0.05  # of a result's size: more than a few exaggerated roundings to bfloat16 make
_NOISY_RUN: Final = "a noisy run of the reference"
_MOST_NOISY_LOSSES: Final = 3  # workers that a job may lose to device asserts in noisy runs


def tolerance_of(op: Op, name: str) -> Tolerance:
    keys = [key for key in op.tolerance if key and names_output(key, name)]
    return op.tolerance.get(max(keys, key=len, default=""), Tolerance())


def coarseness(dtype: torch.dtype, standard: torch.dtype) -> float:
    """How many times larger the rounding errors of `dtype` are. It is at least 1."""
    if not (dtype.is_floating_point and standard.is_floating_point) or FLOAT4 in (dtype, standard):
        return 1.0
    return max(1.0, epsilon(dtype) / epsilon(standard))


class Expectation:
    """Runs the reference as it is and as the oracle; noisy runs follow as they are needed."""

    def __init__(self, op: Op, sample: Sample, device: torch.device) -> None:
        self._op, self._device = op, device
        self.sample = self._own = sample  # the kernel's, and the reference's
        self._contiguous = False
        try:
            self.reference = self._run_plain()
        except DeclarationError:
            # A reference that calls `.view()` is still right about the values.
            if is_context_lost(device) or (plain := _contiguous(sample)) is None:
                raise
            self._own, self._contiguous = plain, True
            self.reference = self._run_plain()
        self.oracle = Oracle()
        self.exact = self.run(self.oracle)
        self._noisy: dict[tuple[str | None, bool], NoisyRuns] = {}

    def _side(self, mode: Oracle | QuickProducts | None) -> Side:
        op, leads = self._op, not isinstance(mode, Oracle)
        assert op.reference is not None
        side = Side(op, op.reference, self._own, self._device, mode, leads=leads)
        side.contiguous_upstream = self._contiguous
        return side

    def _fault(self, error: Exception, how: str) -> Exception:
        if is_out_of_memory(error):
            return NoMemory(f"the reference ran out of memory{how}: {describe(error)}")
        params = format_params(self.sample.case.params)
        place = f" for {params}" if params else ""
        return DeclarationError(f"the reference raised{how}{place}: {describe(error)}")

    @contextlib.contextmanager
    def _blaming_the_reference(self, who: str, how: str, run: int = 0) -> Iterator[None]:
        """`who`, `how` and `run` tell the runs of one sample apart."""
        device = self._device
        with outliving_asserts(device, who, (self._op.name, self.sample.case, how, run)):
            try:
                yield
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
            except (DeclarationError, Unsupported):
                raise
            except Exception as error:
                raise self._fault(error, how) from error

    def _run_plain(self) -> list[Outputs]:
        """For a `resync` case this also writes the reference's state into each step's inputs."""
        with self._blaming_the_reference("the reference", ""), raising_as_on_a_cpu(self._device):
            halves_on_cpu = self._device.type == "cpu" and self.sample.case.dtype.itemsize == 2
            side = self._side(QuickProducts() if halves_on_cpu else None)
            if not self.sample.case.resync:
                return side.run()
            steps, runs = list(self._own.steps), []
            for at in range(len(steps)):
                runs.append(side.call(private_copy(steps[at]), at + 1))
                if at + 1 < len(steps):
                    steps[at + 1] = carry(self._op, steps[at + 1], runs[-1].inputs)
            self.sample = self._own = replace(self._own, steps=steps)
            return runs

    def run(self, oracle: Oracle, who: str = "the reference", index: int = 0) -> list[Outputs]:
        """The reference's outputs at each step, under `oracle`, which checks values itself."""
        # The first loss has shown that the reference has an asserting operator with no check.
        on_host: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if who == _NOISY_RUN and losses_to(who):
            on_host = raising_as_on_a_cpu(self._device, tries_all=True)
        with self._blaming_the_reference(who, " in float64", index), on_host:
            return self._side(oracle).run(carried=not self.sample.case.resync)

    def noisy_run(self, precision: str | None, for_integers: bool, index: int) -> list[Outputs]:
        """Empty if the noise made the reference raise."""
        if _has_given_up_noise():
            return []
        # Real rounding can leave a row exactly constant, and a norm's gradient then explodes.
        # Exaggerated errors never do, so some of the last runs have errors of the real size.
        case, true_size = self.sample.case, index >= _SURE_RUNS and index % 2 == 0
        draw = Draw(
            case.seed + index, case.dtype, precision, true_size=true_size, spares_exact=for_integers
        )
        try:
            return self.run(NoisyOracle(draw), _NOISY_RUN, index)
        except DeclarationError:  # the noise tripped an assertion of the reference's
            require_context(self._device)
            return []

    def _noisy_runs(self, step: int, name: str) -> NoisyRuns:
        is_discrete = self.exact[step - 1].live[name].dtype not in WIDER
        key = tolerance_of(self._op, name).precision, is_discrete
        if key not in self._noisy:
            # Through a proxy, so that no cycle keeps a large sample alive.
            make = partial(Expectation.noisy_run, weakref.proxy(self), *key)
            self._noisy[key] = NoisyRuns(make, self.exact, [0, *dict(_ROUNDS)])
        return self._noisy[key]

    def noise_by_element(self, step: int, name: str) -> Iterator[torch.Tensor]:
        """What the noise allows each element on its own, from ever more runs."""
        expected = as_numbers(self.exact[step - 1].values[name])
        for count, _ in _ROUNDS:
            if count <= _SURE_RUNS:
                spread = self._noisy_runs(step, name).spread(step, name, count)
                yield noise_by_element(expected, spread)

    def compare(
        self,
        step: int,
        name: str,
        actual: torch.Tensor,
        closest: float,
        slack: float = 1.0,
        *,
        usual_size: Callable[[], float],
        extra: torch.Tensor | float = 0.0,
        most_runs: int | None = None,
        logic_has_passed: bool = False,
    ) -> Comparison:
        """`closest` is the largest margin so far: one that may beat it is worked out with care.

        `slack` multiplies the allowance. A result in a coarser dtype than the reference's may also
        be off by the rounding to that dtype. `extra` is added to the allowance. With `most_runs`, a
        failure is not sure.
        """
        at, tolerance = step - 1, tolerance_of(self._op, name)
        dtype, own_dtype = self.exact[at].live[name].dtype.to_real(), actual.dtype.to_real()
        expected = as_numbers(self.exact[at].values[name])
        actual = as_numbers(actual).to(expected.device).reshape(expected.shape)
        is_coarser = coarseness(own_dtype, dtype) > 1

        own = numbers_of(self.reference, step, name, expected)
        for count, enough in [(0, 1.0)] if most_runs == 0 else _ROUNDS:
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
            if comparison.margin <= (min(enough, closest) if count == 1 else enough):
                break
            if most_runs is not None and count >= most_runs:
                break
            if count == _SURE_RUNS and not _may_be_a_rare_event(comparison, room.noise):
                break
        if comparison.margin > 1 and most_runs is None and _has_given_up_noise():
            raise Unsupported(
                f"rounding may explain the error in {name}, but the noisy runs that would tell "
                "keep tripping a device assert in the reference"
            )
        return replace(comparison, is_measured=count > 0)


def _has_given_up_noise() -> bool:
    return losses_to(_NOISY_RUN) >= _MOST_NOISY_LOSSES


def _may_be_a_rare_event(comparison: Comparison, noise: float) -> bool:
    """Such as a near tie that flipped, or an outlier where errors are much amplified."""
    wrong = comparison.wrong
    if comparison.dtype not in WIDER or int(wrong.sum()) <= _FEW_WRONG * wrong.numel():
        return True
    return noise > _NOISY * rms(comparison.expected)


def _contiguous(sample: Sample) -> Sample | None:
    """The same values in plain layouts; None if they are plain already, or share memory."""
    given = [list({id(t): t for t in tensors(inputs).values()}.values()) for inputs in sample.steps]
    if any(len({t.untyped_storage() for t in step}) < len(step) for step in given):
        return None
    everything = [*(tensor for step in given for tensor in step), *sample.upstream.values()]
    if all(tensor.is_contiguous() and not tensor.storage_offset() for tensor in everything):
        return None

    def plain(_: str, tensor: torch.Tensor) -> torch.Tensor:
        return dress_like(tensor.detach().clone(memory_format=torch.contiguous_format), tensor)

    return replace(sample, steps=map_tensors(plain, sample.steps))
