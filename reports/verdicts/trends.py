"""Judge times over a history. The unit of evidence is the run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd

from kernelgauge.reports.store.history import Point
from kernelgauge.reports.store.metrics import format_change, plural
from kernelgauge.reports.store.schema import KERNEL, REFERENCE, Run
from kernelgauge.reports.store.series import Series
from kernelgauge.reports.verdicts import machine, noise
from kernelgauge.reports.verdicts.changepoints import FEWEST_RUNS, Fit, Level, fit_levels
from kernelgauge.reports.verdicts.machine import Control
from kernelgauge.reports.verdicts.noise import Floats
from kernelgauge.reports.verdicts.outcome import RECENT, Onset, Row, Trend, Verdict
from kernelgauge.reports.verdicts.pairs import (
    BLIND_SPOT,
    FEWEST_PROCESSES,
    OVERWHELMING,
    Thresholds,
    relative_interval,
)
from kernelgauge.reports.verdicts.shapes import SHORTEST_LEVEL
from kernelgauge.reports.verdicts.waiving import Waivers

# Under 5%, so that a step of 5% is not lost whenever noise makes it look a little smaller.
DEFAULT_THRESHOLD = 0.03
# Two levels that are not neighbours differ if they are this many standard errors apart.
APART = 3.0
# A faster level in the middle of a series is no baseline unless it lasts this many runs.
SHORTEST_BASELINE = 7
# A level that has appeared and ended this often is taken for a second mode that lasts for days.
MOST_RETURNS = 2
# An unchanged series shows its last runs against the rest.
LAST_RUNS = 10
# A last run this many standard deviations slower is reported as inconclusive, never as regressed.
MENTION_Z = 4.0
# This many series are enough to show what the machine did.
MOST_CONTROLS = 50
IN_DOUBT = "the last time was flagged as untrustworthy"

Track = tuple[Sequence[Run], Sequence[Point]]


@dataclass(frozen=True)
class _Case:
    row: Row  # inconclusive, with no figures yet
    clock: str
    runs: Sequence[Run]
    points: Sequence[Point]
    logs: Floats
    control: Floats  # logs of the yardstick or the reference; NaN where there is none
    limit: float
    peers: "_Peers"


class _Peers:
    """The series of one clock and hardware, as each other's control."""

    def __init__(self, tracks: Mapping[Series, Track]) -> None:
        self._tracks = [track for key, track in tracks.items() if key.subject == KERNEL]

    @cached_property
    def _logs(self) -> pd.DataFrame:
        """The log times of a sample of the series, with a row for each run."""
        columns = [
            pd.Series(np.log([point.seconds for point in points]), list(map(id, runs)))
            for runs, points in self._tracks[:: 1 + len(self._tracks) // MOST_CONTROLS]
        ]
        return pd.concat(columns, axis=1)

    def shift(self, before: Sequence[Run], after: Sequence[Run]) -> Control | None:
        was, now = (self._logs.reindex(list(map(id, runs))).median() for runs in (before, after))
        return machine.common_shift((now - was).dropna().tolist())


def judge_trends(
    clock: str,
    hardware: str,
    tracks: Mapping[Series, Track],
    thresholds: Thresholds,
    waivers: Waivers,
) -> Iterator[Row]:
    """Rows for the kernel's series on one clock and hardware."""
    cases, peers = [], _Peers(tracks)
    for key, (_, points) in tracks.items():
        if key.subject != KERNEL:
            continue
        row = Row(series=key, hardware=hardware, verdict=Verdict.INCONCLUSIVE)
        if all(point.flagged for point in points):
            yield replace(row, after=points[-1].seconds, reason=IN_DOUBT)
        else:
            cases.append(_case(row, clock, tracks, thresholds(key), peers))
    long = [case for case in cases if len(case.logs) >= FEWEST_RUNS]
    fits = dict(zip(map(id, long), fit_levels([case.logs for case in long]), strict=True))
    for case in cases:
        row = _judge(case, fits.get(id(case)), waivers)
        if tracks[row.series][1][-1].flagged and row.verdict is not Verdict.REGRESSED:
            row = replace(row, verdict=Verdict.INCONCLUSIVE, reason=IN_DOUBT)
        yield row


def _case(
    row: Row, clock: str, tracks: Mapping[Series, Track], threshold: float, peers: _Peers
) -> _Case:
    trusted = [pair for pair in zip(*tracks[row.series], strict=True) if not pair[1].flagged]
    runs, points = [run for run, _ in trusted], [point for _, point in trusted]
    control = np.full(len(points), math.nan)
    if clock == "host":
        control = np.log([point.yardstick or math.nan for point in points])
    elif clock == "wall" and (reference := tracks.get(row.series._replace(subject=REFERENCE))):
        seconds = {id(run): point.seconds for run, point in zip(*reference, strict=True)}
        control = np.log([seconds.get(id(run), math.nan) for run in runs])
    limit = machine.threshold_for(clock, threshold, has_yardstick=not np.isnan(control).any())
    logs = np.log([point.seconds for point in points])
    return _Case(row, clock, runs, points, logs, control, limit, peers)


def _judge(case: _Case, fit: Fit | None, waivers: Waivers) -> Row:
    levels = fit.levels if fit else ()
    row = None
    if _baseline(levels, case.limit) is None:
        levels = _overwhelming_step(case) or levels
    freedom = fit.freedom if fit else None
    if (index := _baseline(levels, case.limit)) is not None:
        row = _regression(case, levels, index, freedom, waivers)
    if row is None:
        row = _without_regression(case, fit) if fit else _short_history(case)
    lines = tuple((level.start, level.stop - 1, math.exp(level.value)) for level in levels)
    return replace(row, trend=Trend(case.runs, np.exp(case.logs).tolist(), lines))


def _worse(before: Level, after: Level, limit: float) -> bool:
    """Whether `after` is significantly slower, and exceeds the limit by a standard error.

    The margin is needed because the size of a change that is only just detected is overestimated.
    """
    error = math.hypot(before.error, after.error)
    return after.value - before.value > max(limit + error, APART * error)


def _baseline(levels: Sequence[Level], limit: float) -> int | None:
    """The index of the level that the last one regressed from, or None if it did not regress.

    That is the latest earlier level that is not significantly worse than the best.
    """
    lasting = [
        index
        for index, level in enumerate(levels[:-1])
        if index == 0 or levels[index + 1].start - levels[index - 1].stop >= SHORTEST_BASELINE
    ]
    if not lasting:
        return None
    best = min((levels[index] for index in lasting), key=lambda level: level.value)
    good = [index for index, level in enumerate(levels[:-1]) if not _worse(best, level, 0)]
    beaten = [
        index
        for index in good
        if _worse(levels[index], levels[-1], limit)
        and (index in lasting or _worse(best, levels[-1], limit))
    ]
    return beaten[-1] if beaten else None


def _regression(
    case: _Case, levels: Sequence[Level], index: int, freedom: float | None, waivers: Waivers
) -> Row | None:
    row = _change(case, levels[index:], freedom)
    if (returns := _returns(levels, index)) >= MOST_RETURNS:
        reason = f"has been at this level {returns} times before, and came back each time"
        return replace(row, verdict=Verdict.INCONCLUSIVE, reason=reason)
    if row.verdict is not Verdict.REGRESSED:
        return row
    if waived := waivers.find(row, case.runs, _fitted(levels), math.expm1(case.limit)):
        later = _from_run(levels, waived.start)
        again = _baseline(later, case.limit)
        if again is None:
            is_recent = len(case.runs) - waived.start <= RECENT
            return replace(row, accepted=waived.reason) if is_recent else None
        row = _change(case, later[again:], freedom)
    return waivers.with_limit(row)


def _fitted(levels: Sequence[Level]) -> list[float]:
    """The time of each run, less its noise."""
    ends = [end for level in levels for end in (level.start, level.stop - 1)]
    logs = np.repeat([level.value for level in levels], 2)
    return np.exp(np.interp(np.arange(levels[-1].stop), ends, logs)).tolist()


def _returns(levels: Sequence[Level], baseline: int) -> int:
    """How many times the series was at the last level before and returned to the baseline."""
    near = (levels[-1].value - levels[baseline].value) / 3
    return sum(
        abs(level.value - levels[-1].value) < near
        and abs(after.value - levels[baseline].value) < near
        for level, after in pairwise(levels)
    )


def _from_run(levels: Sequence[Level], start: int) -> list[Level]:
    """The levels as if the history began at `start`, which may be part of the way up a drift."""
    later = [level for level in levels if level.stop > start]
    if later[0].start <= start:
        return later
    last, coming = levels[-len(later) - 1], later[0]
    value = np.interp(start, [last.stop - 1, coming.start], [last.value, coming.value])
    return [Level(start, start + 1, float(value), coming.error), *later]


def _change(case: _Case, levels: Sequence[Level], freedom: float | None) -> Row:
    """The change from the first of `levels` to the last."""
    first, last = levels[0], levels[-1]
    size = last.value - first.value
    # Blame the largest of several moves.
    before, after = max(pairwise(levels), key=lambda pair: (pair[1].value - pair[0].value) * size)
    drift = after.start > before.stop
    reason = f"drifted over {plural(after.start - before.stop + 1, 'run')}" if drift else ""
    if len(levels) > 2:
        reason = f"the sum of {len(levels) - 1} changes, of which this range holds the largest"
    elif not drift:
        reason = f"has held for {plural(last.stop - last.start, 'run')}"
    control = _control(case, first, last)
    doubt = machine.machine_moved(case.clock, size, control, case.limit)
    row = replace(
        case.row,
        before=math.exp(first.value),
        after=math.exp(last.value),
        reason=doubt or reason,
        onset=Onset.between(case.runs[before.stop - 1], case.runs[after.start], drift),
    )
    if freedom and last.error:
        half = noise.half_interval(math.hypot(first.error, last.error), freedom)
        row = replace(row, interval=relative_interval(size, half))
    if case.clock != "device" and size > 0 and not drift:
        # Slower code slows every run, where other work on the machine spares some.
        # The level's first runs are left out, in case the step was placed too early.
        settled = case.logs[min(last.start + SHORTEST_LEVEL - 1, last.stop - 1) : last.stop]
        if settled.min() - case.logs[first.start : first.stop].min() < size / 2:
            return replace(row, reason="the fastest runs did not follow, as on a busy machine")
    if doubt and control:
        return replace(row, shared=control.name == machine.ALL_SERIES)
    return replace(row, verdict=Verdict.REGRESSED if size > 0 else Verdict.IMPROVED)


def _control(case: _Case, first: Level, last: Level) -> Control | None:
    """How far the series' control moved. On a CPU, the other series serve if it has none."""
    spans = [slice(level.start, level.stop) for level in (first, last)]
    before, after = (side[~np.isnan(side)] for side in (case.control[span] for span in spans))
    if len(before) and len(after):
        name = machine.YARDSTICK if case.clock == "host" else machine.REFERENCE
        return Control(name, noise.median(after) - noise.median(before))
    if case.clock == "device":
        return None
    return case.peers.shift(*(case.runs[span] for span in spans))


def _overwhelming_step(case: _Case) -> tuple[Level, ...]:
    """An overwhelming slowdown, seen in several processes, that needs no estimate of noise.

    One slow run is enough only if at most two came before it. With a longer history, a single run
    is taken for an outlier.
    """
    count = len(case.logs)
    for cut in sorted({1, 2, *range(count - LAST_RUNS, count - 1)} & set(range(1, count))):
        before, after = case.logs[:cut], case.logs[cut:]
        several = min(point.processes for point in case.points) >= FEWEST_PROCESSES
        if several and after.min() - before.max() >= math.log(OVERWHELMING):
            return Level(0, cut, noise.median(before), 0), Level(cut, count, noise.median(after), 0)
    return ()


def _short_history(case: _Case) -> Row:
    after = case.points[-1].seconds
    if len(case.logs) == 1:
        return replace(case.row, verdict=Verdict.NEW, after=after)
    reason = f"{plural(len(case.logs), 'run')} so far; it takes {FEWEST_RUNS} to know the noise"
    return replace(
        case.row, before=math.exp(noise.median(case.logs[:-1])), after=after, reason=reason
    )


def _without_regression(case: _Case, fit: Fit) -> Row:
    """The row of a series with no standing regression: improved, inconclusive or unchanged."""
    level, count = fit.levels[-1], len(case.logs)
    if len(fit.levels) > 1 and count - level.start <= RECENT:
        if _worse(level, fit.levels[-2], case.limit):
            row = _change(case, fit.levels[-2:], fit.freedom)
            if len(fit.levels) > 2 and _worse(fit.levels[-3], fit.levels[-2], case.limit):
                return replace(row, reason=f"an earlier regression is fixed; {row.reason}")
            return row
    start = level.start if count - level.start >= FEWEST_RUNS else count - FEWEST_RUNS
    usual = noise.median(case.logs[start:])
    outlying = case.logs[-(SHORTEST_LEVEL - 1) :] - usual > max(case.limit, MENTION_Z * fit.sigma)
    cut = count - min(LAST_RUNS, (count - start) // 2)
    if outlying[-1]:
        cut = count - int(outlying.sum())
    elif fit.suspect is not None and fit.suspect > start:
        cut = fit.suspect
    before, after = noise.median(case.logs[start:cut]), noise.median(case.logs[cut:])
    error = fit.sigma * math.sqrt(1 / (cut - start) + 1 / (count - cut))
    half = noise.half_interval(error, fit.freedom)
    row = replace(
        case.row,
        before=math.exp(before),
        after=math.exp(after),
        interval=relative_interval(after - before, half),
    )
    if outlying[-1] or (cut == fit.suspect and abs(after - before) > case.limit):
        runs = "run" if cut == count - 1 else f"{count - cut} runs"
        reason = f"{format_change(row.change)} in the last {runs}: more runs will tell"
        return replace(row, reason=reason, onset=Onset.between(case.runs[cut - 1], case.runs[cut]))
    if half > case.limit + BLIND_SPOT:
        return replace(row, reason=f"too noisy to tell: runs differ by {fit.sigma:.0%}")
    return replace(row, verdict=Verdict.UNCHANGED)
