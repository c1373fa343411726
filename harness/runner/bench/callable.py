"""Time one callable in this process, by the rules that `bench` has for a subject."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from kernelgauge import bridge
from kernelgauge.generate.copies import raw_bytes, tensors
from kernelgauge.runner.bench.times import cuda_clock
from kernelgauge.timing.clock import TimedCall, wall_clock
from kernelgauge.timing.compiled import NO_GRAPH, compiles_nothing
from kernelgauge.timing.measure import CACHED_OUTPUT, Measured, measure_on_cpu, measure_on_device
from kernelgauge.timing.recomputing import recomputes
from kernelgauge.timing.stopping import Rule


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
    """The first call's result, and the times unless it is emulated.

    Tensors that it overwrites are restored before each run, and end as one call leaves them.
    """
    given = [one for one in tensors((args, kwargs)).values() if one.layout == torch.strided]
    memories = {one.untyped_storage(): raw_bytes(one) for one in given}
    before = [(memory, memory.clone()) for memory in memories.values()]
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

    trials = {"kernel": (trial := TimedCall(partial(function, *args, **kwargs), prepare))}
    seen = [*given, *tensors(result).values()]
    if any(one.is_cuda for one in seen) or (not seen and torch.cuda.is_initialized()):
        device = cuda_clock()
        is_anew = partial(recomputes, given=given)
        [measured] = measure_on_device(trials, device, Rule(), is_anew).values()
        timed = TimedCallable(device.name, device.card, measured)
    else:
        [measured] = measure_on_cpu(trials, clock := wall_clock(), Rule()).values()
        timed = TimedCallable(clock.name, "", measured)
    flags = (*measured.flags, *[NO_GRAPH] * compiles_nothing(trial))
    flags += (CACHED_OUTPUT,) * (not recomputes(trial, given))
    for (memory, _), once in zip(changed, after, strict=True):
        memory.copy_(once)
    return result, timed._replace(measured=replace(measured, flags=flags))
