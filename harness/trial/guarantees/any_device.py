"""The op is right when its tensors are not on the current device."""

from functools import partial
from typing import Any, Final

import torch

from kernelgauge import bridge
from kernelgauge.call import mutated
from kernelgauge.generate.copies import map_tensors, tensors
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.tree import RESULT, leaves
from kernelgauge.trial.guarantees.probe import Probe
from kernelgauge.trial.records import Trial

BREACH: Final = "With its tensors on cuda:1 while cuda:0 is current"


def _on_fake_gpus(probe: Probe) -> Trial:
    def elsewhere(**inputs: Any) -> Any:
        call = partial(probe.op.kernel, **inputs)
        return bridge.on_second_fake_gpu(
            call, tensors(inputs).values(), partial(tensors, path=RESULT)
        )

    return probe.held_to_plain(elsewhere, probe.run(elsewhere))


def _on_real_gpus(probe: Probe) -> Trial:
    here = torch.device("cuda", torch.cuda.current_device())
    there = torch.device("cuda", int(here.index == 0))

    def elsewhere(**inputs: Any) -> Any:
        moved = map_tensors(
            lambda _, tensor: tensor.to(there) if tensor.is_cuda else tensor, inputs
        )
        result = probe.op.kernel(**moved)
        for name, tensor in tensors(result, RESULT).items():
            if tensor.device == here:
                raise KernelFault(Kind.DEVICE, f"{name} is on {here}, the current device")
        for path, state in tensors(mutated(probe.op, inputs)).items():
            state.copy_(tensors(moved)[path])
        return map_tensors(lambda _, tensor: tensor.to(here) if tensor.is_cuda else tensor, result)

    return probe.held_to_plain(elsewhere, probe.run(elsewhere))


def test(probe: Probe) -> Trial | None:
    op, inputs = probe.op, leaves(probe.sample.steps[0]).values()
    has_module = any(isinstance(leaf, torch.nn.Module) for leaf in inputs)  # It cannot be moved.
    if probe.platform.gpu_for(op) is None or has_module or probe.is_empty:
        return None
    if not probe.platform.is_hardware:
        return _on_fake_gpus(probe)
    # A stray access may cost the context, which is too much for a mere probe. Those, and a machine
    # with one GPU, are left to the emulator.
    if torch.cuda.device_count() > 1 and Guarantee.ANY_DEVICE in op.guarantees:
        return _on_real_gpus(probe)
    return None
