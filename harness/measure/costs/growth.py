"""How the Python path's cost grows with a param, line by line.

A wrapper's total cost mixes fixed, linear and quadratic parts, so a quadratic part stays hidden
until it is large. The cost of a single line follows one power of the param, so its exponent can be
fitted at any size.
"""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from types import FrameType
from typing import Any, TypeVar

from kernelgauge.collector import no_collection
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.places import Owner, owner_of

T = TypeVar("T")

# The exponent from which a line's run count is superlinear. At small sizes, n log n and counts that
# are rounded up come too close to 1.5 for that to be the limit.
_SUPERLINEAR = 1.7
# A line that runs fewer times is ignored: its cost is negligible, and its count is too coarse to
# fit an exponent to.
_LEAST_RUNS = 200
# The exponent from which a line's time is superlinear. It is lower than the limit for counts,
# because a fixed part of the time flattens the exponent. Cache effects alone stay below it.
_SUPERLINEAR_TIME = 1.4
_LEAST_SECONDS = 2e-3
# Timing every line of a long quadratic loop would fill the memory.
_TIMES_KEPT = 100_000


@dataclass(frozen=True)
class Profile:
    runs: Mapping[SourceLine, int]  # the same in every run
    functions: Mapping[str, int]  # those runs, by function
    seconds: Mapping[SourceLine, float]  # runs times the median run, with the libraries it calls

    @property
    def busiest_line(self) -> str:
        line = max(self.runs, key=self.runs.__getitem__, default=None)
        return f"{_name(line)} runs {self.runs[line]:,} times" if line else ""


def profile(call: Callable[[], T], timer: Callable[[], float] | None = None) -> tuple[T, Profile]:
    """Count the lines of the op's own code that `call` runs, and time them if given a timer."""
    runs: Counter[tuple[Any, int]] = Counter()
    times: defaultdict[tuple[Any, int] | None, list[float]] = defaultdict(list)
    running, since = None, 0.0

    def on_line(frame: FrameType, event: str, _: object) -> Any:
        nonlocal running, since
        if timer and len(kept := times[running]) < _TIMES_KEPT:
            kept.append(timer() - since)
        running = (frame.f_code, frame.f_lineno) if event == "line" else None
        if running:
            runs[running] += 1
        since = timer() if timer else 0.0
        return on_line

    def on_call(frame: FrameType, event: str, _: object) -> Any:
        return on_line if owner_of(frame.f_code.co_filename) is Owner.USER else None

    previous = sys.gettrace()
    # A collection takes longer the more tensors there are, whichever line it hits.
    with no_collection():
        sys.settrace(on_call)
        try:
            result = call()
        finally:
            sys.settrace(previous)

    by_line: Counter[SourceLine] = Counter()
    functions: Counter[str] = Counter()
    seconds: defaultdict[SourceLine, float] = defaultdict(float)
    for (code, number), count in runs.items():
        line = SourceLine(code.co_filename, number)
        by_line[line] += count
        functions[code.co_qualname.split(".<locals>")[0]] += count
        seconds[line] += count * median(times[code, number] or [0.0])
    return result, Profile(by_line, functions, seconds)


@dataclass(frozen=True)
class Growth:
    power: int  # 0 for constant, 1 for linear, 2 for quadratic
    evidence: str = ""  # a clause that names the line, if the power is over 1

    def clause(self, param: str) -> str:
        word = {1: "linear", 2: "quadratic", 3: "cubic"}.get(self.power, f"power {self.power}")
        return f"{word} in `{param}`" + (f": {self.evidence}" if self.evidence else "")


def _exponent(sizes: Sequence[int], costs: Sequence[float]) -> float:
    return math.log(costs[1] / costs[0]) / math.log(sizes[1] / sizes[0]) if min(costs) > 0 else 0.0


def _name(line: SourceLine) -> str:
    return f"{Path(line.file).name}:{line.line}"


def fit_runs(sizes: Sequence[int], profiles: Sequence[Profile]) -> Growth:
    """The steepest growth that a line keeps up over every step of the rising sizes."""
    totals = [sum(counted.runs.values()) for counted in profiles]
    worst = Growth(int(totals[-1] > totals[0]))
    for line, most in sorted(profiles[-1].runs.items(), key=lambda item: -item[1]):
        counts = [counted.runs.get(line, 0) for counted in profiles]
        steps = range(len(sizes) - 1)
        exponent = min(_exponent(sizes[at : at + 2], counts[at : at + 2]) for at in steps)
        if most >= _LEAST_RUNS and exponent >= _SUPERLINEAR and round(exponent) > worst.power:
            evidence = (
                f"{_name(line)} runs {counts[0]:,} times at {sizes[0]} and {most:,} at {sizes[-1]}"
            )
            worst = Growth(round(exponent), evidence)
    return worst


def _relative_time(timed: Profile, line: SourceLine) -> float:
    """A line's time, in units of the cheapest line's, which is only the tracer's overhead.

    That cancels the machine's speed, which can halve from one second to the next.
    """
    unit = min(timed.seconds[at] / runs for at, runs in timed.runs.items() if timed.seconds[at] > 0)
    runs = timed.runs.get(line, 0)
    return max(timed.seconds.get(line, 0.0) / unit - runs, runs)


def fit_seconds(sizes: Sequence[int], small: Sequence[Profile], large: Sequence[Profile]) -> Growth:
    """Find an inner loop that runs in C, such as `sum(sizes[:i])` or `x in a_list`.

    The fastest large run is compared with the median small run, so noise is more likely to hide a
    loop than to invent one.
    """
    if not all(any(timed.seconds.values()) for timed in (*small, *large)):
        return Growth(1)
    for line in sorted(large[0].seconds, key=lambda line: -large[0].seconds[line]):
        if min(timed.seconds.get(line, 0.0) for timed in large) < _LEAST_SECONDS:
            continue
        before = median(_relative_time(timed, line) for timed in small)
        after = min(_relative_time(timed, line) for timed in large)
        if _exponent(sizes, (before, after)) >= _SUPERLINEAR_TIME:
            slower = f"{after / before:.0f} times as long at {sizes[1]} as at {sizes[0]}"
            return Growth(2, f"{_name(line)} takes {slower}")
    return Growth(1)
