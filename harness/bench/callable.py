"""Time one callable in this process, by the rules that `bench` has for a subject."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from kernelgauge import bridge
from kernelgauge.bench.card import card_alone, cuda_clock
from kernelgauge.generate.copies import raw_bytes, tensors
from kernelgauge.measure.timing.clock import TimedCall, wall_clock
from kernelgauge.measure.timing.compiled import NO_GRAPH, compiles_nothing
from kernelgauge.measure.timing.measure import (
    CACHED_OUTPUT,
    Measured,
    measure_on_cpu,
    measure_on_device,
)
from kernelgauge.measure.timing.recomputing import recomputes
from kernelgauge.measure.timing.stopping import Rule
from kernelgauge.workers import device_lock


class TimedCallable(NamedTuple):
    clock: str
    gpu: str
    measured: Measured


def time_callable(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    setup: Callable[[], object],
) -> tuple[Any, TimedCallable | None]:
    """Return the first call's result and the times, which are None for an emulated call.

    Tensors that the function overwrites are restored before each run, and end as one call leaves
    them.
    """
    arguments = tensors((args, kwargs)).values()
    given = [tensor for tensor in arguments if tensor.layout == torch.strided]
    memories = {tensor.untyped_storage(): raw_bytes(tensor) for tensor in given}
    before = [(memory, memory.clone()) for memory in memories.values()]
    card = _card_of(given)
    # The first call runs the autotuners, which time kernels too.
    with device_lock.exclusive(card) if card else contextlib.nullcontext():
        setup()
        result = function(*args, **kwargs)
    if bridge.cuda_is_faked():
        return result, None
    changed = [(memory, old) for memory, old in before if not torch.equal(memory, old)]
    after = [memory.clone() for memory, _ in changed]
    del before

    def prepare() -> None:
        for memory, old in changed:
            memory.copy_(old)
        setup()

    def own_flags() -> list[str]:
        flags = [NO_GRAPH] if compiles_nothing(trial) else []
        return flags if recomputes(trial, given) else [*flags, CACHED_OUTPUT]

    trial = TimedCall(partial(function, *args, **kwargs), prepare)
    trials = {"kernel": trial}
    seen = [*given, *tensors(result).values()]
    if not seen and torch.cuda.is_initialized():
        card = torch.device("cuda", torch.cuda.current_device())
    if card := card or _card_of(seen):
        with torch.cuda.device(card), card_alone() as turn:
            device, is_recomputed = cuda_clock(), partial(recomputes, given=given)
            [measured] = measure_on_device(trials, device, Rule(), is_recomputed).values()
            flags = own_flags()
        timed, flags = TimedCallable(device.name, device.card, measured), [*flags, *turn.flags]
    else:
        [measured] = measure_on_cpu(trials, clock := wall_clock(), Rule()).values()
        timed, flags = TimedCallable(clock.name, "", measured), own_flags()
    for (memory, _), once in zip(changed, after, strict=True):
        memory.copy_(once)
    return result, timed._replace(measured=replace(measured, flags=(*measured.flags, *flags)))


def _card_of(seen: Sequence[torch.Tensor]) -> torch.device | None:
    return next((tensor.device for tensor in seen if tensor.is_cuda), None)
