"""When warm-up is over, and when there are samples enough."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

_Z_95 = 1.96


@dataclass(frozen=True)
class Rule:
    """The seconds are for each subject, and include the work outside the timed region."""

    warm_at_least_s: float = 0.05  # an idle card takes tens of milliseconds to raise its clocks
    warm_at_most_s: float = 1.0
    window: int = 5  # samples in each of the two windows that warm-up compares
    drift: float = 0.03  # warm once their medians are this close
    min_samples: int = 10  # fewer give no interval for a median
    max_samples: int = 200  # keeps run files small; more say little about the next process
    precision: float = 0.005  # well under the 1 to 2% by which processes differ
    sample_at_most_s: float = 0.5
    slow_call_s: float = 1.0  # calls this long need no warm-up after the first, and few samples
    min_slow_samples: int = 3
    graphs: bool = True  # replay a kernel that is shorter than its launch as a CUDA graph


def uncertainty(samples: Sequence[float]) -> float:
    """Half the width of the median's 95% interval, as a share of it, for any distribution."""
    ordered, count = sorted(samples), len(samples)
    if count < 2 or ordered[-1] <= 0:
        return math.inf
    rank = max(0, math.floor((count - _Z_95 * math.sqrt(count)) / 2) - 1)
    middle = median(ordered)
    return (ordered[-1 - rank] - ordered[rank]) / (2 * middle) if middle > 0 else math.inf


def is_warm(samples: Sequence[float], rule: Rule) -> bool:
    if samples and samples[-1] >= rule.slow_call_s:
        return True
    if len(samples) < 2 * rule.window:
        return False
    last = median(samples[-rule.window :])
    before = median(samples[-2 * rule.window : -rule.window])
    return abs(last - before) <= rule.drift * last


def samples_in_budget(cost_s: float, rule: Rule) -> float:
    fewest = rule.min_slow_samples if cost_s >= rule.slow_call_s else rule.min_samples
    return min(max(rule.sample_at_most_s / cost_s, fewest), rule.max_samples)


def is_enough(samples: Sequence[float], rule: Rule, out_of_time: bool) -> bool:
    if len(samples) >= rule.max_samples:
        return True
    if len(samples) >= rule.min_slow_samples and min(samples) >= rule.slow_call_s:
        return True
    if len(samples) < rule.min_samples:
        return False
    return out_of_time or uncertainty(samples) <= rule.precision
