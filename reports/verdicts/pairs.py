"""Judge the times of two runs. The unit of evidence is the process."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from kernelgauge.reports.store.metrics import plural
from kernelgauge.reports.store.schema import KERNEL, REFERENCE, Timing
from kernelgauge.reports.store.series import Series, process_times, yardstick_of
from kernelgauge.reports.verdicts import machine, noise
from kernelgauge.reports.verdicts.machine import Control
from kernelgauge.reports.verdicts.noise import Floats, Prior
from kernelgauge.reports.verdicts.outcome import Row, Verdict

DEFAULT_THRESHOLD = 0.05
FALSE_DISCOVERY_RATE = 0.01
# With fewer on either side, the noise between processes is little more than a guess.
FEWEST_PROCESSES = 3
# Identical code seldom moves this far from one process to the next, even on a shared runner.
OVERWHELMING = 1.6
# The processes of one run execute at about the same time, so their spread misses some of the noise
# between two runs. At least this much is added for it.
UNSEEN_NOISE = {"device": 0.01}
UNSEEN_CPU_NOISE = 0.03
# The degrees of freedom that this added noise is given.
UNSEEN_FREEDOM = 30
# Beyond the threshold, an interval may reach this much further and still be `unchanged`.
BLIND_SPOT = 0.1


Thresholds = Callable[[Series], float]


@dataclass(frozen=True)
class _Pair:
    key: Series
    timings: tuple[Timing, Timing]
    before: Floats  # the log of each process's time
    after: Floats
    control: Control | None  # the yardstick or the reference

    @property
    def clock(self) -> str:
        return self.timings[1].clock

    @property
    def size(self) -> float:
        return noise.median(self.after) - noise.median(self.before)

    @property
    def processes(self) -> int:
        return min(len(self.before), len(self.after))

    @property
    def freedom(self) -> int:
        return len(self.before) + len(self.after) - 2

    @property
    def variance(self) -> float:
        squares = sum(np.var(side) * len(side) for side in (self.before, self.after))
        return float(squares) / self.freedom


def judge_pairs(
    clock: str,
    hardware: str,
    base: Mapping[Series, Timing],
    new: Mapping[Series, Timing],
    thresholds: Thresholds,
) -> Iterator[Row]:
    """Rows for the kernel's series that both runs have, on one clock."""
    pairs = [
        _Pair(key, (base[key], timing), *_logs(base, new, key), _control(clock, base, new, key))
        for key, timing in new.items()
        if key.subject == KERNEL and key in base
    ]
    known = [pair for pair in pairs if pair.processes >= FEWEST_PROCESSES]
    prior = Prior.learn([pair.variance for pair in known], [pair.freedom for pair in known])
    spread = noise.spread_of([pair.size for pair in pairs])
    unseen = max(UNSEEN_NOISE.get(clock, UNSEEN_CPU_NOISE), spread)
    errors = {pair.key: _error(pair, prior, unseen) for pair in known}
    p = [noise.two_sided_p(pair.size / errors[pair.key][0], errors[pair.key][1]) for pair in known]
    found = {pair.key for pair in compress(known, noise.discoveries(p, FALSE_DISCOVERY_RATE))}
    on_cpu = clock != "device" and bool(pairs)
    shift = machine.common_shift([pair.size for pair in pairs]) if on_cpu else None
    load = max(machine.load_of(run.values()) for run in (base, new)) if on_cpu else 0.0
    for pair in pairs:
        row = Row(
            series=pair.key,
            hardware=hardware,
            verdict=Verdict.INCONCLUSIVE,
            before=math.exp(noise.median(pair.before)),
            after=math.exp(noise.median(pair.after)),
        )
        if pair.key in errors:
            half = noise.half_interval(*errors[pair.key])
            row = replace(row, interval=relative_interval(pair.size, half))
        limit = machine.threshold_for(clock, thresholds(pair.key), pair.control is not None)
        established = pair.key in found or _overwhelming(pair, spread, load)
        yield _decide(pair, row, limit, pair.control or shift, established, load)


def relative_interval(size: float, half: float) -> tuple[float, float]:
    return math.expm1(size - half), math.expm1(min(size + half, 50))


def _decide(
    pair: _Pair, row: Row, limit: float, control: Control | None, established: bool, load: float
) -> Row:
    """Give `row`, which starts as inconclusive, its verdict or the reason why it has none."""
    if flags := [flag for timing in pair.timings for flag in timing.flags]:
        return replace(row, reason=f"the time is in doubt: {flags[-1]}")
    if abs(pair.size) > limit:
        if control and (doubt := machine.machine_moved(pair.clock, pair.size, control, limit)):
            if control.name == machine.YARDSTICK and abs(pair.size - control.move) < limit / 2:
                row = replace(row, verdict=Verdict.UNCHANGED)
            return replace(row, reason=doubt, shared=control.name == machine.ALL_SERIES)
        fastest = (pair.after.min() - pair.before.min()) * np.sign(pair.size)
        if pair.clock != "device" and fastest <= machine.must_remain(pair.clock, pair.size, limit):
            return replace(row, reason="the fastest process did not follow, as on a busy machine")
        if established:
            return replace(row, verdict=Verdict.REGRESSED if pair.size > 0 else Verdict.IMPROVED)
        if row.interval is None and load:
            busy = f"the machine was busy: a median was {math.exp(load):.1f} times its minimum"
            return replace(row, reason=busy, shared=True)
    if row.interval is None:
        count = plural(pair.processes, "process", "es")
        return replace(
            row, reason=f"{count} on a side; it takes {FEWEST_PROCESSES} to know the noise"
        )
    if abs(pair.size) > limit or row.interval[1] > math.expm1(limit) + BLIND_SPOT:
        return replace(row, reason="too noisy to tell from this many processes")
    return replace(row, verdict=Verdict.UNCHANGED)


def _error(pair: _Pair, prior: Prior, unseen: float) -> tuple[float, float]:
    """The standard error of the change, and its degrees of freedom by Satterthwaite's rule."""
    variance, freedom = prior.moderate(pair.variance, pair.freedom)
    seen = variance * (1 / len(pair.before) + 1 / len(pair.after))
    total = seen + unseen**2
    return math.sqrt(total), total**2 / (seen**2 / freedom + unseen**4 / UNSEEN_FREEDOM)


def _overwhelming(pair: _Pair, spread: float, load: float) -> bool:
    """Whether the change exceeds what scatter or load explains, with the samples well apart."""
    reach = machine.reach_of(load, math.exp(max(pair.before.min(), pair.after.min())))
    if abs(pair.size) < max(math.log(OVERWHELMING), 5 * spread, reach):
        return False
    fast, slow = pair.timings if pair.size > 0 else pair.timings[::-1]
    high, low = (0.75, 0.25) if pair.clock == "device" else (0, 0)
    upper = max(np.quantile(samples, high) for samples in fast.samples if samples)
    return bool(upper < min(np.quantile(samples, low) for samples in slow.samples if samples))


def _logs(
    base: Mapping[Series, Timing], new: Mapping[Series, Timing], key: Series
) -> tuple[Floats, Floats]:
    return np.log(process_times(base[key])), np.log(process_times(new[key]))


def _control(
    clock: str, base: Mapping[Series, Timing], new: Mapping[Series, Timing], key: Series
) -> Control | None:
    if clock == "host":
        before, after = yardstick_of(base[key]), yardstick_of(new[key])
        return Control(machine.YARDSTICK, math.log(after / before)) if before and after else None
    reference = key._replace(subject=REFERENCE)
    if clock != "wall" or reference not in base or reference not in new:
        return None
    earlier, later = _logs(base, new, reference)
    return Control(machine.REFERENCE, noise.median(later) - noise.median(earlier))
