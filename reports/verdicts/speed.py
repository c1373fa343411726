"""How fast the last run was: against the reference and baselines, and against the roofline."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import pandas as pd

from kernelgauge.reports.store.schema import KERNEL, Run, Timing
from kernelgauge.reports.store.series import Series, hardware_of, process_medians, series_of


@dataclass(frozen=True)
class Speed:
    series: Series
    hardware: str
    seconds: float
    timing: Timing
    speedups: dict[str, float]  # the other's time over the kernel's, by its name


def speeds_of(runs: Sequence[Run]) -> list[Speed]:
    """Device and wall times only: host time says nothing of a kernel's speed."""
    records = [
        (
            (series_of(timing)._replace(subject=KERNEL), hardware_of(run.machine, timing.clock)),
            timing.subject,
            median(medians),
            timing,
        )
        for run in runs
        for timing in run.timings
        if timing.clock != "host" and not timing.flags and (medians := process_medians(timing))
    ]
    frame = pd.DataFrame(records, columns=["call", "subject", "seconds", "timing"])
    frame = frame.drop_duplicates(["call", "subject"], keep="last")
    kernels, others = frame[frame.subject == KERNEL], frame[frame.subject != KERNEL]
    speeds = {
        row.call: Speed(row.call[0], row.call[1], row.seconds, row.timing, {})
        for row in kernels.itertuples()
    }
    for row in others.merge(kernels, on="call", suffixes=("", "_kernel")).itertuples():
        speeds[row.call].speedups[row.subject] = row.seconds / row.seconds_kernel
    return [speed for speed in speeds.values() if speed.speedups or speed.timing.gb_per_s]
