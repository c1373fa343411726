"""Split each series of log times into levels, with false discoveries controlled over them all.

A step has to pass two tests. The first is a t-test between the levels on its two sides, which is
powerful but assumes normal noise. The second applies if a level is short, and assumes no
distribution: given the base rate of outliers and second modes in all the series, such a segment
must be unlikely to arise by chance.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
from scipy import special

from kernelgauge.reports.verdicts import noise, shapes
from kernelgauge.reports.verdicts.base_rates import BaseRates, revisit_p
from kernelgauge.reports.verdicts.noise import Floats, Prior
from kernelgauge.reports.verdicts.shapes import SHORTEST_LEVEL

FEWEST_RUNS = 2 * SHORTEST_LEVEL
# This rate holds over all series and both directions. The threshold and the base-rate test lower it
# further.
FALSE_DISCOVERY_RATE = 0.02
# A smaller suite is corrected as if it had this many series, since it has power to spare.
SMALLEST_SUITE = 40
# The base-rate test's limit: the expected number of series that show such a segment by chance, for
# each one reported.
CHANCE_SEGMENT_RATE = 0.005
# The p-value, within one series, at which a step remains a suspect or ends a regression.
SUSPICION_RATE = 0.02
# From LONG_LEVEL runs the base-rate test is skipped, since no streak of outliers is that long. From
# VERY_LONG_LEVEL runs Fisher's test is skipped too, since the t-test then holds even for a series
# with two modes.
LONG_LEVEL, VERY_LONG_LEVEL = 20, 100
# A shorter level is too short to treat any run as an outlier, so its runs must agree.
SHORTEST_ROBUST = 5
# Up to this share of a level's runs may be outliers. More than that is a second mode.
OUTLIER_SHARE = 0.15
# In units of the variance: how much better than one step a ramp must fit, and the penalty for each
# further step.
RAMP_PENALTY, STEP_PENALTY = 3.0, 10.0

Span = tuple[int, int]


@dataclass(frozen=True)
class Level:
    """Runs `start` to `stop`, exclusive. The series drifts across a gap between two levels."""

    start: int
    stop: int
    value: float
    error: float


@dataclass(frozen=True)
class Fit:
    levels: tuple[Level, ...]
    sigma: float  # of one run
    freedom: float
    suspect: int | None  # where a last step seems to start that is not established


@dataclass(frozen=True)
class _Step:
    at: int
    size: float
    p: float  # allows for the search along the series


class _Series:
    def __init__(self, values: Floats, inflation: float) -> None:
        self.values, self.inflation = values, inflation
        self.rough = noise.rough_sigma(values)
        self.smooth = shapes.without_outliers(values, self.rough)
        cuts = shapes.propose_steps(self.smooth, self.rough * math.sqrt(inflation))
        self.cuts = shapes.place_steps(values, cuts, self.rough)
        self.prior = Prior()
        # Neighbouring cuts are nearly the same test, so a long series holds few independent ones.
        self.tests = min(1 + (len(values) - FEWEST_RUNS) / 2, 10 * math.log(len(values)))
        self._summaries: dict[Span, tuple[float, float]] = {}

    @property
    def spans(self) -> list[Span]:
        return list(pairwise([0, *self.cuts, len(self.values)]))

    @property
    def core(self) -> float:
        """The standard deviation within one mode, estimated as that of a typical series."""
        return math.sqrt(self.prior.variance) or self.rough

    def summary(self, low: int, high: int) -> tuple[float, float]:
        """The mean and the sum of squares of some runs, with outliers winsorised."""
        if (low, high) not in self._summaries:
            centre = noise.median(self.values[low:high])
            offsets = self.values[low:high] - centre
            fewest = 1 if len(offsets) >= SHORTEST_ROBUST else 0
            outliers = max(int(OUTLIER_SHARE * len(offsets)), fewest)
            kept = np.sort(np.abs(offsets))[-1 - outliers]
            limit = max(shapes.OUTLIER_Z * self.rough, kept)
            offsets = np.clip(offsets, -limit, limit)
            mean = float(offsets.mean())
            self._summaries[low, high] = centre + mean, float(np.sum((offsets - mean) ** 2))
        return self._summaries[low, high]

    def variance(self) -> tuple[float, float]:
        freedom = len(self.values) - len(self.spans)
        return sum(self.summary(*span)[1] for span in self.spans) / freedom, freedom

    def scattered(self, low: int, high: int, variance: float) -> bool:
        """Is this level clearly noisier than the rest of the series?"""
        return bool(special.chdtrc(high - low - 1, self.summary(low, high)[1] / variance) < 0.001)

    def mean_variance(self, low: int, high: int, variance: float) -> float:
        if self.scattered(low, high, variance):
            variance = self.summary(low, high)[1] / (high - low - 1)
        return variance * self.inflation / (high - low)

    def steps(self) -> list[_Step]:
        variance, freedom = self.prior.moderate(*self.variance())
        steps = []
        for left, right in pairwise(self.spans):
            size = self.summary(*right)[0] - self.summary(*left)[0]
            error = math.sqrt(sum(self.mean_variance(*side, variance) for side in (left, right)))
            few = [
                high - low - 1
                for low, high in (left, right)
                if high - low < SHORTEST_ROBUST and self.scattered(low, high, variance)
            ]
            p = self.tests * noise.two_sided_p(size / error, min([freedom, *few]))
            steps.append(_Step(right[0], size, p))
        return steps

    def prune(self, doubtful: Callable[["_Series"], list[_Step]]) -> None:
        """Drop the weakest doubtful step and look again, until none is left."""
        while self.cuts and (weak := doubtful(self)):
            index = self.cuts.index(max(weak, key=lambda step: step.p).at)
            del self.cuts[index]
            self.cuts = shapes.place_steps(self.values, self.cuts, self.rough)

    def residuals(self) -> Floats:
        """Each run's distance from the lower median of its level.

        The lower median is an observed value, so two modes stay their full distance apart.
        """
        parts = [self.values[low:high] for low, high in self.spans]
        return np.concatenate([part - np.sort(part)[(len(part) - 1) // 2] for part in parts])


@dataclass(frozen=True)
class _Criteria:
    """What a step must show, given how many series there are and how many have changed."""

    p: float
    chance_segments: float
    base_rates: BaseRates

    def unproven(self, series: _Series) -> list[_Step]:
        steps, spans = series.steps(), series.spans
        weak, after_rise = [], False
        for index, step in enumerate(steps):
            usual, segment = sorted((index, index + 1), key=lambda i: spans[i][0] - spans[i][1])
            doubt = self._doubt(series, step, spans[usual], spans[segment])
            # A segment that has ended could have occurred anywhere in the series, so its p-values
            # are multiplied by the number of runs.
            inner = 0 < segment < len(steps) and steps[segment - 1].size * steps[segment].size < 0
            ends_rise = after_rise and step.size < 0 and step.p <= SUSPICION_RATE
            if doubt * (len(series.values) if inner else 1) > 1 and not ends_rise:
                weak.append(step)
            after_rise = doubt <= 1 and step.size > 0
        return weak

    def _doubt(self, series: _Series, step: _Step, longer: Span, shorter: Span) -> float:
        """The worst result of the tests, as a multiple of its limit. Over 1, the step fails."""
        usual, segment = series.values[slice(*longer)], series.values[slice(*shorter)]
        doubts = [step.p / self.p]
        if step.p <= self.p and len(segment) < VERY_LONG_LEVEL:
            doubts.append(revisit_p(usual, segment, series.core) * series.tests / self.p)
        if step.p <= self.p and len(segment) < LONG_LEVEL:
            doubts.append(self.base_rates.expected(usual, segment) / self.chance_segments)
        return max(doubts)


def _insignificant_steps(series: _Series) -> list[_Step]:
    return [step for step in series.steps() if step.p > SUSPICION_RATE]


def fit_levels(logs: Sequence[Floats]) -> list[Fit]:
    """Fit all the series of one clock and hardware. Each needs FEWEST_RUNS values."""
    if not logs:
        return []
    inflation = noise.inflation(logs)
    suite = [_Series(values, inflation) for values in logs]
    # The prior is learnt twice, because steps that are later pruned absorb some of the noise and
    # make the first estimate too low.
    for _ in range(2):
        prior = Prior.learn(*zip(*(series.variance() for series in suite), strict=True))
        for series in suite:
            series.prior = prior
            series.prune(_insignificant_steps)
    best = [min(step.p for step in series.steps()) if series.cuts else 1.0 for series in suite]
    found = max(sum(noise.discoveries(best, FALSE_DISCOVERY_RATE)), 1)
    criteria = _Criteria(
        FALSE_DISCOVERY_RATE * found / max(len(suite), SMALLEST_SUITE),
        CHANCE_SEGMENT_RATE * max(found / 4, 1),  # a few of those found may be second modes
        BaseRates([series.residuals() for series in suite]),
    )
    fits = []
    for series in suite:
        suspected = series.cuts[-1:]
        series.prune(criteria.unproven)
        settled = max(series.cuts, default=0) + SHORTEST_LEVEL
        fits.append(_fit(series, next((cut for cut in suspected if cut >= settled), None)))
    return fits


def _fit(series: _Series, suspect: int | None) -> Fit:
    variance, freedom = series.prior.moderate(*series.variance())
    levels = [
        Level(*span, series.summary(*span)[0], math.sqrt(series.mean_variance(*span, variance)))
        for span in series.spans
    ]
    merged = levels[:1]
    for _, pairs in groupby(pairwise(levels), key=lambda pair: pair[1].value > pair[0].value):
        stairs = [merged.pop(), *(after for _, after in pairs)]
        merged += _as_drift(series, stairs, variance) or stairs
    return Fit(tuple(merged), math.sqrt(variance), freedom, suspect)


def _as_drift(series: _Series, stairs: list[Level], variance: float) -> list[Level]:
    """Replace steps that all go one way by a ramp, if that fits better."""
    low, high = stairs[0].start, stairs[-1].stop
    if len(stairs) == 2 and min(level.stop - level.start for level in stairs) < FEWEST_RUNS:
        return []
    ramp = shapes.best_ramp(series.smooth[low:high])
    misfit = shapes.step_misfit(series.smooth, [*(level.start for level in stairs), high])
    penalty = RAMP_PENALTY - STEP_PENALTY * (len(stairs) - 2)
    if ramp is None or ramp.misfit + penalty * variance >= misfit:
        return []
    error = math.sqrt(variance * series.inflation * ramp.leverage / 2)
    return [
        Level(low, low + ramp.start + 1, ramp.before, error),
        Level(low + ramp.stop, high, ramp.after, error),
    ]
