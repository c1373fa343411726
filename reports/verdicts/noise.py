"""Estimates of noise that several series share, and the control of false discoveries."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

Floats = NDArray[np.float64]

# No clock repeats to better than 0.1%. Without a floor, equal values would prove any change.
LEAST_NOISE = 1e-3
# With fewer series than this, their spread says nothing about any one of them.
FEWEST_PEERS = 8
# The most degrees of freedom that the prior from the other series may add to a series' own.
MOST_BORROWED = 60.0
# The cap on the autocorrelation between successive runs. Above it, noise cannot be told from real
# change.
MOST_PERSISTENCE = 0.8
# An autocorrelation estimated from fewer runs, over all series, is unreliable and is scaled down.
PERSISTENCE_RUNS = 200
MAD_TO_SIGMA = 1.4826


@dataclass(frozen=True)
class Prior:
    """What the series say about the variance of any one of them (Smyth's moderated t)."""

    variance: float = 0.0
    freedom: float = 0.0

    @classmethod
    def learn(cls, variances: Sequence[float], freedoms: Sequence[float]) -> "Prior":
        if len(variances) < FEWEST_PEERS:
            return cls()
        half = np.asarray(freedoms) / 2
        logs = np.log(np.maximum(variances, LEAST_NOISE**2)) - special.digamma(half) + np.log(half)
        centre = float(np.median(logs))
        spread = MAD_TO_SIGMA * float(np.median(np.abs(logs - centre)))
        excess = spread**2 - float(np.mean(special.polygamma(1, half)))
        freedom = min(2 / max(excess, 1e-9), MOST_BORROWED, float(np.sqrt(2 * half.sum())) * 2)
        return cls(float(np.exp(centre)), freedom)

    def moderate(self, variance: float, freedom: float) -> tuple[float, float]:
        """Pull a variance toward the typical one, unless it is too large to be typical."""
        variance = max(variance, LEAST_NOISE**2)
        if not self.freedom or special.chdtrc(freedom, freedom * variance / self.variance) < 0.02:
            return variance, freedom
        total = freedom + self.freedom
        return (variance * freedom + self.variance * self.freedom) / total, total


def rough_sigma(values: Floats) -> float:
    """Estimate the standard deviation from successive differences, to resist steps and outliers."""
    return max(median(np.abs(np.diff(values))) * MAD_TO_SIGMA / np.sqrt(2), LEAST_NOISE)


def median(values: Floats) -> float:
    """The same as `np.median`, which takes ten times as long on short arrays."""
    ordered = np.sort(values)
    return float(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def inflation(series: Sequence[Floats]) -> float:
    """The factor by which autocorrelation between runs inflates the variance of a mean.

    With a correlation r between neighbours, differences two runs apart have 1 + r times the
    variance of those one run apart.
    """
    near, far, count = 0.0, 0.0, 0
    for values in series:
        sigma = rough_sigma(values)
        lag1, lag2 = np.diff(values) / sigma, (values[2:] - values[:-2]) / sigma
        # Steps and outliers are left out, at five times the differences' own deviation.
        lag1, lag2 = lag1[np.abs(lag1) < 7], lag2[np.abs(lag2) < 7]
        if len(lag1) and len(lag2):
            near += float(np.mean(lag1**2)) * len(lag2)
            far += float(np.sum(lag2**2))
            count += len(lag2)
    if not near:
        return 1.0
    persistence = float(np.clip(far / near - 1 - 1.5 / np.sqrt(count), 0, MOST_PERSISTENCE))
    persistence *= min(count / PERSISTENCE_RUNS, 1)
    return (1 + persistence) / (1 - persistence)


def spread_of(changes: Sequence[float]) -> float:
    """The deviation among changes, even if half of them are real (Rousseeuw and Croux's Qn)."""
    if len(changes) < FEWEST_PEERS:
        return 0.0
    some = np.asarray(changes[:: 1 + len(changes) // 500])
    first, second = np.triu_indices(len(some), 1)
    return 2.22 * float(np.quantile(np.abs(some[first] - some[second]), 0.25))


def two_sided_p(t: float, freedom: float) -> float:
    return 2 * float(special.stdtr(freedom, -abs(t)))


def half_interval(error: float, freedom: float) -> float:
    """Half the width of a 95% interval."""
    return float(special.stdtrit(freedom, 0.975)) * error


def discoveries(p_values: Sequence[float], rate: float) -> list[bool]:
    """Whether Benjamini and Hochberg's procedure accepts each."""
    return list(stats.false_discovery_control(np.minimum(p_values, 1)) <= rate) if p_values else []
