"""Name what is tracked from run to run, and the hardware that keeps its times apart."""

import math
from statistics import median
from typing import NamedTuple

from kernelgauge.reports.store.schema import KERNEL, MachineRecord, Timing

TIME_METRICS = {"device": "device_time", "wall": "wall_time", "host": "host_time"}


class Series(NamedTuple):
    op: str
    workload: str = ""
    dtype: str = ""
    phase: str = ""
    metric: str = ""
    subject: str = KERNEL
    kernel: str = ""
    target: str = ""

    @property
    def call(self) -> tuple[str, str, str, str]:
        """The pass of one workload that this is a figure of."""
        return self.op, self.workload, self.dtype, self.phase

    @property
    def variant(self) -> str:
        """All that tells this series from the op's others of the same metric."""
        parts = (self.kernel, self.target, self.phase, self.dtype, self.workload)
        return " · ".join(filter(None, parts))

    @property
    def name(self) -> str:
        return " · ".join(filter(None, (self.op, self.metric, self.variant)))


def series_of(timing: Timing) -> Series:
    metric = TIME_METRICS.get(timing.clock, f"{timing.clock}_time")
    return Series(timing.op, timing.workload, timing.dtype, timing.phase, metric, timing.subject)


def hardware_of(machine: MachineRecord, clock: str) -> str:
    if clock == "device" and machine.gpu:
        return machine.gpu
    parts = [machine.cpu or machine.host or "unknown CPU"]
    if clock != "host" and machine.cores:
        parts.append("1 core" if machine.cores == 1 else f"{machine.cores} cores")
    if clock != "host":
        parts.append(machine.gpu)
    return ", ".join(filter(None, [*parts, machine.runtime]))


def process_medians(timing: Timing) -> list[float]:
    """One figure for each process: samples within a process understate the noise."""
    medians = (median(samples) for samples in timing.samples if samples)
    return [value for value in medians if 0 < value < math.inf]


def process_times(timing: Timing) -> list[float]:
    """Each process's time for verdicts: on a CPU its fastest sample, since load only adds time."""
    if timing.clock == "device":
        return process_medians(timing)
    times = []
    for samples in timing.samples:
        fastest = min(samples, default=math.inf)
        if not fastest > 0:  # filtering costs more than min(), so it is done only if it matters
            fastest = min((sample for sample in samples if sample > 0), default=math.inf)
        if fastest < math.inf:
            times.append(fastest)
    return times


def yardstick_of(timing: Timing) -> float:
    """The median yardstick time over the processes, or zero if there is none."""
    usable = [value for value in timing.yardstick if 0 < value < math.inf]
    return median(usable) if usable else 0.0
