"""The reference's side of a trial: its runs as it is, in float64 and with noise."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Final

import torch

from kernelgauge.bridge.torch.dispatch.value_checks import raising_as_on_a_cpu
from kernelgauge.generate.copies import dress_like, map_tensors, private_copy, tensors
from kernelgauge.judge.oracle.mode import Oracle, QuickProducts
from kernelgauge.judge.outputs import Outputs
from kernelgauge.judge.runs import Expectation
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import (
    DeclarationError,
    NoMemory,
    Unsupported,
    describe,
    is_out_of_memory,
)
from kernelgauge.model.op import Op, format_params
from kernelgauge.trial.calls.lost_context import (
    is_context_lost,
    losses_to,
    require_context,
    surviving_asserts,
)
from kernelgauge.trial.calls.sides import Side, carry

_REFERENCE: Final = "the reference"
_NOISY_RUN: Final = "a noisy run of the reference"
_MOST_NOISY_LOSSES: Final = 3  # workers that a job may lose to device asserts in noisy runs


def run_reference(op: Op, sample: Sample, device: torch.device) -> Expectation:
    """Run the reference as it is and in float64. Raises DeclarationError if it fails."""
    reference = _Reference(op, sample, device)
    try:
        own = reference.run_as_it_is()
    except DeclarationError:
        # A reference that calls `.view()` is still right about the values.
        if is_context_lost(device) or (contiguous := _contiguous(sample)) is None:
            raise
        reference = _Reference(op, contiguous, device, is_contiguous=True)
        own = reference.run_as_it_is()
    oracle = Oracle()
    return Expectation(
        sample=reference.sample if sample.case.resync else sample,
        reference=own,
        in_float64=reference.run_under(oracle),
        oracle=oracle,
        rerun=reference.run_under,
        noisy_run=reference.run_noisy,
        has_given_up_noise=_has_given_up_noise,
    )


class _Reference:
    def __init__(
        self, op: Op, sample: Sample, device: torch.device, *, is_contiguous: bool = False
    ) -> None:
        """With `is_contiguous`, the inputs were made contiguous, and so are upstream gradients."""
        self._op, self._device, self._is_contiguous = op, device, is_contiguous
        self.sample = sample

    def run_as_it_is(self) -> list[Outputs]:
        """For a `resync` case this also writes the reference's state into each step's inputs."""
        with self._blamed(_REFERENCE, ""), raising_as_on_a_cpu(self._device):
            halves_on_cpu = self._device.type == "cpu" and self.sample.case.dtype.itemsize == 2
            side = self._side(QuickProducts() if halves_on_cpu else None)
            if not self.sample.case.resync:
                return side.run()
            steps, runs = list(self.sample.steps), []
            for at in range(len(steps)):
                runs.append(side.call(private_copy(steps[at]), at + 1))
                if at + 1 < len(steps):
                    steps[at + 1] = carry(self._op, steps[at + 1], runs[-1].inputs)
            self.sample = replace(self.sample, steps=steps)
            return runs

    def run_under(self, oracle: Oracle) -> list[Outputs]:
        """An oracle checks the values of indices itself, so it needs no `raising_as_on_a_cpu`."""
        with self._blamed(_REFERENCE, " in float64"):
            return self._side(oracle).run(carried=not self.sample.case.resync)

    def run_noisy(self, oracle: Oracle, index: int) -> list[Outputs]:
        if _has_given_up_noise():
            return []
        on_host: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if losses_to(_NOISY_RUN):  # So the reference has an asserting operator with no check.
            on_host = raising_as_on_a_cpu(self._device, tries_all=True)
        try:
            with self._blamed(_NOISY_RUN, " in float64", index), on_host:
                return self._side(oracle).run(carried=not self.sample.case.resync)
        except DeclarationError:  # The noise tripped an assertion of the reference's.
            require_context(self._device)
            return []

    def _side(self, mode: Oracle | QuickProducts | None) -> Side:
        op, is_first_run = self._op, not isinstance(mode, Oracle)
        assert op.reference is not None
        side = Side(op, op.reference, self.sample, self._device, mode, draws_upstream=is_first_run)
        side.contiguous_upstream = self._is_contiguous
        return side

    @contextlib.contextmanager
    def _blamed(self, who: str, how: str, run: int = 0) -> Iterator[None]:
        """Report an error in the block as the reference's. The arguments tell its runs apart."""
        device = self._device
        with surviving_asserts(device, who, (self._op.name, self.sample.case, how, run)):
            try:
                yield
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
            except (DeclarationError, Unsupported):
                raise
            except Exception as error:
                raise self._fault(error, how) from error

    def _fault(self, error: Exception, how: str) -> Exception:
        if is_out_of_memory(error):
            return NoMemory(f"the reference ran out of memory{how}: {describe(error)}")
        params = format_params(self.sample.case.params)
        place = f" for {params}" if params else ""
        return DeclarationError(f"the reference raised{how}{place}: {describe(error)}")


def _has_given_up_noise() -> bool:
    return losses_to(_NOISY_RUN) >= _MOST_NOISY_LOSSES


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
