"""Emulate a sample that lies on a GPU, in the process that holds it.

Native CUDA code must never be given host addresses, so the GPU first shows that the call has none.
That run also fills the caches of the user's code. Their tensors move to the host for as long as the
emulation takes, so the emulation finds them, and leaves no host tensor of its own behind.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Final

import torch

from kernelgauge import bridge
from kernelgauge.bridge.modes.writers import Writers, watching_launches
from kernelgauge.generate.copies import private_copy, tensors
from kernelgauge.model.case import Sample
from kernelgauge.model.declare import FixedInputs
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.op import Op, without_addresses
from kernelgauge.trial.calls.lost_context import stops_the_trial
from kernelgauge.trial.calls.sides import Side
from kernelgauge.trial.platform import Platform
from kernelgauge.workers import isolation

_MOST_ELEMENTS: Final = 200_000_000  # that the reference touches: some ten seconds of emulation


def watched(op: Op, samples: Iterable[Sample], platform: Platform) -> Writers:
    """Run the reference and the kernel on the GPU, to see who writes to their tensors."""
    writers = Writers()
    for sample in samples:
        key = without_addresses(f"{op.name} for its native code {sample.case}")
        if isolation.loss_at(key):
            break
        with isolation.guard(key):
            before = len(writers.foreign)
            _watch(writers, op, sample, platform)
            if (seen := len(writers.foreign)) > before:
                # Such memory is native code's if each call brings more of it.
                _watch(writers, op, sample, platform)
                writers.met_native_code |= len(writers.foreign) > seen
        if writers.met_native_code:
            break
    return writers


def _watch(writers: Writers, op: Op, sample: Sample, platform: Platform) -> None:
    """Call the reference and the kernel. What they raise is for a trial to report."""
    sample = replace(sample, upstream=dict(sample.upstream))
    tuning = platform.tuning(sample.case.config)

    def copy_upstream(_: str, grad: torch.Tensor) -> torch.Tensor:
        writers.given([copy := private_copy(grad)])
        return copy

    functions = [op.kernel] if op.reference is None else [op.reference, op.kernel]
    for function in functions:
        side = Side(op, function, sample, platform.device, writers, draws_upstream=True)
        side.before_forward = lambda inputs: writers.given(tensors(inputs).values())
        side.copy_upstream = copy_upstream
        try:
            with watching_launches(writers, platform.device, platform.gpu, tuning):
                for outputs in side.run():
                    writers.used(tensors(outputs.live).values())
                    writers.compare_all()
        except (Exception, SystemExit) as error:
            platform.context_lost(error)
            if stops_the_trial(error, platform.device):
                raise


@contextlib.contextmanager
def moved_to_host(kept: Iterable[torch.Tensor]) -> Iterator[None]:
    """The tensors keep their identity, as they do in `Module.cpu()`."""
    on_gpu = [(tensor, tensor.data) for tensor in kept]
    copies = private_copy([data for _, data in on_gpu], torch.device("cpu"))
    try:
        for (tensor, _), copy in zip(on_gpu, copies, strict=True):
            tensor.data = copy
        yield
    finally:
        for tensor, data in on_gpu:
            tensor.data = data


class HostSample:
    """A sample of a GPU's, ready for the emulator."""

    def __init__(self, op: Op, sample: Sample, on_gpu: Platform, elements: int) -> None:
        """`elements` are those that the reference touches. Raises Unsupported."""
        if elements > _MOST_ELEMENTS:
            raise Unsupported("it is too large to emulate")
        if on_gpu.device.index or torch.cuda.current_device():
            # The fake GPU is cuda:0, so the caches of that device would be given host tensors.
            raise Unsupported("it is not on cuda:0")
        writers = watched(op, [sample], on_gpu)
        if writers.met_native_code:
            raise Unsupported("it runs native code")
        if writers.met_kept_kernel:  # The emulator would not see its launch, on host addresses.
            raise Unsupported("it launches a compiled kernel that it has kept")
        self.op, self._kept = op, list(writers.kept.values())
        emulation = bridge.Emulation(host_apart=False)
        self.platform = replace(on_gpu, device=torch.device("cpu"), emulation=emulation)
        steps, earlier, upstream = private_copy(
            (sample.steps, sample.earlier, sample.upstream), self.platform.device
        )
        self.sample = replace(sample, steps=steps, earlier=earlier, upstream=upstream)
        if isinstance(op.builder, FixedInputs):  # It would go on giving tensors on the GPU.
            self.op = replace(op, builder=FixedInputs(steps[0]))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """The setting in which to call the user's code on `sample`."""
        with moved_to_host(self._kept), self.platform.host(self.op):
            yield
