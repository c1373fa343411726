"""Tell a call that computes its result from one that hands back a cached one."""

from collections.abc import Iterable

import torch

from kernelgauge.generate.copies import raw_bytes, tensors
from kernelgauge.measure.timing.clock import TimedCall


def main_output(trial: TimedCall, given: Iterable[torch.Tensor]) -> torch.Tensor | None:
    """The largest result of a run that is not simply memory that the run was `given`."""
    trial.prepare()
    outputs = tensors(trial.run()).values()
    storages = {tensor.untyped_storage() for tensor in given if tensor.layout == torch.strided}
    own = [
        tensor.data
        for tensor in outputs
        if tensor.layout == torch.strided and tensor.untyped_storage() not in storages
    ]
    return max(own, key=torch.Tensor.numel, default=None)


def recomputes(trial: TimedCall, given: list[torch.Tensor]) -> bool:
    """Wipe a run's result and run again: a cache, or a graph that missed work, gives zeros."""
    first = main_output(trial, given)
    if first is None or not (memory := raw_bytes(first)).any():
        return True
    kept = memory.clone()
    memory.zero_()
    second = main_output(trial, given)
    recomputed = second is None or bool(raw_bytes(second).any())
    memory.copy_(kept)
    return recomputed
