"""Measure a set of subjects on a CPU or on a device, and say which times to doubt."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from statistics import median
from typing import Protocol

from kernelgauge.measure.timing.clock import Clock, TimedCall
from kernelgauge.measure.timing.sampler import sample
from kernelgauge.measure.timing.stopping import Rule
from kernelgauge.measure.timing.telemetry import unusual_throttling

SIDE_STREAM = "work goes on in another stream after the timed one has finished"
CACHED_OUTPUT = "the output is cached, not computed at each call"
BELOW_ROOFLINE = "faster than this card can move the bytes or do the arithmetic"
UNSETTLED = "the time still drifted when warm-up ended"

# A second synchronisation of an idle device varies by a few microseconds.
_LEAST_ESCAPED_S = 10e-6
_LEAST_ESCAPED_SHARE = 0.05
_PROBES = 3
_YARDSTICK = "<yardstick>"


class Device(Clock, Protocol):
    """What timing needs of an accelerator beyond its clock. `CudaClock` explains each."""

    def hide_launch(self, trial: TimedCall) -> float: ...
    def waits_for_device(self, trial: TimedCall) -> bool: ...
    def capture(self, trial: TimedCall) -> TimedCall | None: ...
    def escaped(self, trial: TimedCall) -> float: ...
    def peak_memory(self, trial: TimedCall) -> int: ...
    def reading_state(self) -> AbstractContextManager[dict[str, str]]: ...
    def forget(self) -> None: ...


@dataclass(frozen=True)
class Measured:
    seconds: tuple[float, ...]
    flags: tuple[str, ...] = ()
    yardstick: float | None = None  # the median time of fixed work, taken in turn with these
    peak_memory: int | None = None
    graphed: bool = False
    state: Mapping[str, str] = field(default_factory=dict)  # the card's, while it was sampled


def _fixed_work() -> object:
    """The yardstick: calls, allocation and hashing, like a wrapper's work.

    Do not change it, or its times in existing histories can no longer be compared with new ones.
    """
    return [max(dict.fromkeys((at, at + 1, at + 2))) for at in range(200)]


def measure_on_cpu(
    trials: Mapping[str, TimedCall], clock: Clock, rule: Rule
) -> dict[str, Measured]:
    """A shared CPU's speed varies from minute to minute, so a yardstick is timed alongside."""
    samples = sample({**trials, _YARDSTICK: TimedCall(_fixed_work, _fixed_work)}, clock, rule)
    yardstick = median(samples[_YARDSTICK].seconds)
    return {name: Measured(samples[name].seconds, yardstick=yardstick) for name in trials}


def measure_on_device(
    trials: Mapping[str, TimedCall],
    device: Device,
    rule: Rule,
    recomputes: Callable[[TimedCall], bool],
) -> dict[str, Measured]:
    """Time the trials on a GPU, as CUDA graphs where a launch takes longer than its kernels.

    `recomputes` tells whether a trial writes its result anew, which shows that a graph captured all
    of the work.
    """
    timed, flags, peaks = {}, {}, {}
    try:
        for name, trial in trials.items():
            peaks[name] = device.peak_memory(trial)
            launch_s = device.hide_launch(trial)
            device_s = median(device.time([trial] * _PROBES))
            escapes = device.escaped(trial) > max(_LEAST_ESCAPED_S, _LEAST_ESCAPED_SHARE * device_s)
            flags[name] = [SIDE_STREAM] if escapes else []
            timed[name] = trial
            short = rule.graphs and device_s < launch_s
            if short and not escapes and not device.waits_for_device(trial):
                graph = device.capture(trial)
                if graph is not None and recomputes(graph):
                    device.hide_launch(graph)
                    timed[name] = graph
        with device.reading_state() as state:
            samples = sample(timed, device, rule)
    finally:
        device.forget()
    throttling = unusual_throttling(state)
    for name in trials:
        if not samples[name].settled:
            flags[name].append(UNSETTLED)
        if throttling:
            flags[name].append(f"the card was throttled: {throttling}")
    return {
        name: Measured(
            samples[name].seconds,
            tuple(flags[name]),
            peak_memory=peaks[name],
            graphed=timed[name] is not trial,
            state=state,
        )
        for name, trial in trials.items()
    }
