"""Judge the times of two runs. The unit of evidence is the process."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from kernelgauge.reports.store.metrics import format_change
from kernelgauge.reports.store.schema import KERNEL, REFERENCE, Timing
from kernelgauge.reports.store.series import Series, process_medians, yardstick_of
from kernelgauge.reports.verdicts import noise
from kernelgauge.reports.verdicts.noise import Floats, Prior
from kernelgauge.reports.verdicts.outcome import Row, Verdict

DEFAULT_THRESHOLD = 0.05
FALSE_DISCOVERY_RATE = 0.01
# With fewer on either side, the noise between processes is little more than a guess.
FEWEST_PROCESSES = 3
# Identical code seldom moves this far from one process to the next, even on a shared runner.
OVERWHELMING = 1.6
# Host time on shared runners drifts by tens of percent. A yardstick cancels much of that.
HOST_THRESHOLD, BARE_HOST_THRESHOLD = 0.5, 1.0
# Load on a machine may slow a kernel this many times as much as it slows the control.
CONTROL_MARGIN = 2
# The processes of one run execute at about the same time, so their spread misses some of the noise
# between two runs. At least this much is added for it.
UNSEEN_NOISE = {"device": 0.01}
UNSEEN_CPU_NOISE = 0.03
# The degrees of freedom that this added noise is given.
UNSEEN_FREEDOM = 30
# Beyond the threshold, an interval may reach this much further and still be `unchanged`.
BLIND_SPOT = 0.1


@dataclass(frozen=True)
class _Pair:
    key: Series
    timings: tuple[Timing, Timing]
    before: Floats  # the log of each process's median
    after: Floats
    control: float | None  # how the yardstick or the reference moved

    @property
    def size(self) -> float:
        return noise.median(self.after) - noise.median(self.before)

    @property
    def fastest(self) -> float:
        """How the best sample moved. Other work on a CPU only ever adds time."""
        before, after = (
            min(value for samples in timing.samples for value in samples if 0 < value < math.inf)
            for timing in self.timings
        )
        return math.log(after) - math.log(before)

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


def threshold_for(clock: str, threshold: float, controlled: bool) -> float:
    """As a difference of logs."""
    if clock == "host":
        threshold = max(threshold, HOST_THRESHOLD if controlled else BARE_HOST_THRESHOLD)
    return math.log1p(threshold)


def machine_moved(clock: str, size: float, control: float | None, limit: float) -> str:
    """Why a change may be the machine's and not the code's; empty if it is the code's."""
    needed = _needed(clock, size, limit)
    if control is None or abs(size) - CONTROL_MARGIN * max(control * np.sign(size), 0) > needed:
        return ""
    name = "a fixed piece of work" if clock == "host" else "the reference"
    return f"{name} moved {format_change(math.expm1(control))} too: the machine may be the cause"


def judge_pairs(
    clock: str,
    hardware: str,
    base: Mapping[Series, Timing],
    new: Mapping[Series, Timing],
    threshold: float,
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
    p = {
        pair.key: noise.two_sided_p(pair.size / errors[pair.key][0], errors[pair.key][1])
        for pair in known
    }
    found = noise.discoveries(list(p.values()), FALSE_DISCOVERY_RATE)
    for pair in pairs:
        significant = p.get(pair.key, 1) <= FALSE_DISCOVERY_RATE * found / max(len(p), 1)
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
        limit = threshold_for(clock, threshold, pair.control is not None)
        verdict, reason = _decide(pair, row, limit, significant or _overwhelming(pair, spread))
        yield replace(row, verdict=verdict, reason=reason)


def relative_interval(size: float, half: float) -> tuple[float, float]:
    return math.expm1(size - half), math.expm1(min(size + half, 50))


def _needed(clock: str, size: float, limit: float) -> float:
    """How much of a change must remain once the machine's part is taken out."""
    return limit if clock == "host" else max(limit, abs(size)) / 2


def _decide(pair: _Pair, row: Row, limit: float, established: bool) -> tuple[Verdict, str]:
    if flags := [flag for timing in pair.timings for flag in timing.flags]:
        return Verdict.INCONCLUSIVE, f"the time is in doubt: {flags[-1]}"
    clock = pair.timings[1].clock
    if clock == "host" and pair.control is not None and abs(pair.size) > limit:
        if abs(pair.size - pair.control) < limit / 2:
            return Verdict.UNCHANGED, machine_moved(clock, pair.size, pair.control, limit)
    if established and abs(pair.size) > limit:
        if doubt := machine_moved(clock, pair.size, pair.control, limit):
            return Verdict.INCONCLUSIVE, doubt
        if clock != "device" and pair.fastest * np.sign(pair.size) <= _needed(
            clock, pair.size, limit
        ):
            return Verdict.INCONCLUSIVE, "the fastest samples did not follow, as on a busy machine"
        return Verdict.REGRESSED if pair.size > 0 else Verdict.IMPROVED, ""
    if row.interval is None:
        count = f"{pair.processes} process{'es' * (pair.processes > 1)}"
        return (
            Verdict.INCONCLUSIVE,
            f"{count} on a side; it takes {FEWEST_PROCESSES} to know the noise",
        )
    if abs(pair.size) > limit or row.interval[1] > math.expm1(limit) + BLIND_SPOT:
        return Verdict.INCONCLUSIVE, "too noisy to tell from this many processes"
    return Verdict.UNCHANGED, ""


def _error(pair: _Pair, prior: Prior, unseen: float) -> tuple[float, float]:
    """The standard error of the change, and its degrees of freedom by Satterthwaite's rule."""
    variance, freedom = prior.moderate(pair.variance, pair.freedom)
    seen = variance * (1 / len(pair.before) + 1 / len(pair.after))
    total = seen + unseen**2
    return math.sqrt(total), total**2 / (seen**2 / freedom + unseen**4 / UNSEEN_FREEDOM)


def _overwhelming(pair: _Pair, spread: float) -> bool:
    """Far beyond the other series' scatter, and with the two runs' samples well apart."""
    if abs(pair.size) < max(math.log(OVERWHELMING), 5 * spread):
        return False
    fast, slow = pair.timings if pair.size > 0 else pair.timings[::-1]
    upper = max(np.quantile(samples, 0.75) for samples in fast.samples if samples)
    return bool(upper < min(np.quantile(samples, 0.25) for samples in slow.samples if samples))


def _logs(
    base: Mapping[Series, Timing], new: Mapping[Series, Timing], key: Series
) -> tuple[Floats, Floats]:
    return np.log(process_medians(base[key])), np.log(process_medians(new[key]))


def _control(
    clock: str, base: Mapping[Series, Timing], new: Mapping[Series, Timing], key: Series
) -> float | None:
    if clock == "host":
        before, after = yardstick_of(base[key]), yardstick_of(new[key])
        return math.log(after) - math.log(before) if before and after else None
    reference = key._replace(subject=REFERENCE)
    if clock != "wall" or reference not in base or reference not in new:
        return None
    earlier, later = _logs(base, new, reference)
    return noise.median(later) - noise.median(earlier)
