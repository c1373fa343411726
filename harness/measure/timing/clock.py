"""The interface that all timing goes through, and the clocks that need no GPU."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kernelgauge.collector import no_collection

# Sandboxes that count CPU time in scheduler ticks cannot time a call of microseconds.
_COARSEST_CPU_CLOCK_S = 2e-5


def _nothing() -> None:
    return None


@dataclass(frozen=True, eq=False)
class TimedCall:
    run: Callable[[], object]  # what is timed
    prepare: Callable[[], object] = _nothing  # before each run, outside the timed region


class Clock(Protocol):
    name: str  # "device", "wall" or "host"

    def time(self, trials: Sequence[TimedCall]) -> list[float]:
        """Prepare and run each trial in turn, and return the seconds that each run took."""
        ...

    def now(self) -> float:
        """The seconds that budgets are counted in."""
        ...


@dataclass
class CpuClock:
    name: str
    read: Callable[[], float]
    queued: Callable[[], float] = float  # the seconds on `read` that went to other processes

    def time(self, trials: Sequence[TimedCall]) -> list[float]:
        seconds = []
        with no_collection():  # A collection's pause would be charged to an arbitrary call.
            for trial in trials:
                trial.prepare()
                queued = self.queued()
                start = self.read()
                result = trial.run()
                took = self.read() - start
                queued = self.queued() - queued
                # A wait for a core that is longer than the run must have begun outside it.
                seconds.append(took - queued if queued < took else took)
                del result  # freed outside the timed region
        return seconds

    def now(self) -> float:
        return time.perf_counter()


@functools.cache
def thread_timer() -> Callable[[], float]:
    """This thread's CPU time, which leaves out what other processes take, if it is fine enough."""
    steps = []
    for _ in range(3):
        start = time.thread_time()
        while (now := time.thread_time()) == start:
            pass
        steps.append(now - start)
    return time.thread_time if min(steps) <= _COARSEST_CPU_CLOCK_S else time.perf_counter


def _waited_for_core() -> float:
    try:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0


def wall_clock() -> Clock:
    """Elapsed time, less the time that this thread was ready to run and had no core."""
    return CpuClock("wall", time.perf_counter, _waited_for_core)


def host_clock() -> Clock:
    return CpuClock("host", thread_timer())
