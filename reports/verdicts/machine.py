"""Whether a change of time on a CPU's clock may be the machine's doing, and not the code's."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kernelgauge.reports.store.metrics import format_change
from kernelgauge.reports.store.schema import Timing
from kernelgauge.reports.verdicts.noise import FEWEST_PEERS

# Host time on shared runners drifts by tens of percent. A yardstick cancels much of that.
HOST_THRESHOLD, BARE_HOST_THRESHOLD = 0.5, 1.0
# Load on a machine may slow a kernel this many times as much as it slows the control.
CONTROL_MARGIN = 2
# A machine is busy if any series has a median this many times its minimum.
BUSY = 1.1
# Other work on the same core slows every sample, the fastest too, by up to about this factor.
SHARED_CORE = 2.5
# A sample that takes longer than this cannot slip in between the scheduler's interruptions.
TIME_SLICE_S = 4e-3

YARDSTICK, REFERENCE, ALL_SERIES = "a fixed piece of work", "the reference", "all series"


class Control(NamedTuple):
    """A time that the change under test cannot affect, and how far it moved anyway."""

    name: str
    move: float  # a difference of logs


def threshold_for(clock: str, threshold: float, has_yardstick: bool) -> float:
    """The threshold for a time on this clock, as a difference of logs."""
    if clock == "host":
        threshold = max(threshold, HOST_THRESHOLD if has_yardstick else BARE_HOST_THRESHOLD)
    return math.log1p(threshold)


def common_shift(moves: Sequence[float]) -> Control | None:
    """How far at least three series in four moved one way, if a machine can account for that."""
    if len(moves) < FEWEST_PEERS:
        return None
    low, high = np.quantile(moves, [0.25, 0.75])
    shift = float(np.clip(0, low, high))
    return Control(ALL_SERIES, shift) if abs(shift) <= math.log(SHARED_CORE) else None


def must_remain(clock: str, size: float, limit: float) -> float:
    """How much of a change must be left once the machine's part is taken out."""
    return limit if clock == "host" else max(limit, abs(size)) / 2


def machine_moved(clock: str, size: float, control: Control | None, limit: float) -> str:
    """Why a change may be the machine's; empty if it is the code's."""
    share = CONTROL_MARGIN * max(control.move * np.sign(size), 0) if control else 0
    if not control or not share or abs(size) - share > must_remain(clock, size, limit):
        return ""
    moved = f"moved {format_change(math.expm1(control.move))}"
    when = "at once" if control.name == ALL_SERIES else "too"
    return f"{control.name} {moved} {when}: the machine may be the cause"


def load_of(timings: Iterable[Timing]) -> float:
    """How far a busy machine moved a median from its minimum, as a log. 0 if it was not busy."""
    usable = (
        [s for s in samples if 0 < s < math.inf] for timing in timings for samples in timing.samples
    )
    gaps = [math.log(np.median(samples) / min(samples)) for samples in usable if samples]
    return max(gaps) if max(gaps) > math.log(BUSY) else 0.0


def reach_of(load: float, seconds: float) -> float:
    """How far that machine may move the fastest sample of a call that takes so long."""
    if not load:
        return 0.0
    if seconds > TIME_SLICE_S:
        return math.log(SHARED_CORE) + load
    return math.log(SHARED_CORE)
