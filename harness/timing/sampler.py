"""Time several subjects in turns, so that a drifting machine affects them all alike."""

from collections.abc import Mapping
from dataclasses import dataclass

from kernelgauge.timing.clock import Clock, TimedCall
from kernelgauge.timing.stopping import Rule, is_enough, is_warm

# A GPU clock waits for the device once a batch, so a batch holds many short calls.
_BATCH_S = 0.02
_MAX_ROUNDS_IN_BATCH = 10


@dataclass(frozen=True)
class Samples:
    seconds: tuple[float, ...]
    settled: bool  # False if warm-up ran out of time while the times still drifted


class _Rounds:
    """Runs every subject once a round. The order rotates, so none always goes first."""

    def __init__(self, trials: Mapping[str, TimedCall], clock: Clock) -> None:
        self._trials, self._clock = trials, clock
        self._done = 0
        self._in_batch = 1

    def add_batch(self, samples: Mapping[str, list[float]]) -> None:
        names = list(samples)
        order = [
            names[(self._done + round_ + place) % len(names)]
            for round_ in range(self._in_batch)
            for place in range(len(names))
        ]
        seconds = self._clock.time([self._trials[name] for name in order])
        for name, sample in zip(order, seconds, strict=True):
            samples[name].append(sample)
        self._done += self._in_batch
        round_s = max(sum(seconds) / self._in_batch, _BATCH_S / _MAX_ROUNDS_IN_BATCH)
        self._in_batch = max(1, round(_BATCH_S / round_s))


def sample(trials: Mapping[str, TimedCall], clock: Clock, rule: Rule) -> dict[str, Samples]:
    """Warm up until every subject is stable, then sample until each median is well known.

    Each trial must have run once already: compilation is no part of warm-up's budget.
    """
    rounds = _Rounds(trials, clock)

    warm_up: dict[str, list[float]] = {name: [] for name in trials}
    settled: set[str] = set()
    start = clock.now()
    while True:
        rounds.add_batch(warm_up)
        spent = clock.now() - start
        if spent >= rule.warm_at_least_s:
            settled |= {name for name in trials if is_warm(warm_up[name], rule)}
        if len(settled) == len(trials) or spent >= rule.warm_at_most_s * len(trials):
            break
    # Beside a slow subject there may be too few rounds to see a drift, or to rule one out.
    settled |= {name for name in trials if len(warm_up[name]) < 2 * rule.window}

    kept: dict[str, list[float]] = {name: [] for name in trials}
    going = list(trials)
    start = clock.now()
    while True:
        rounds.add_batch({name: kept[name] for name in going})
        out_of_time = clock.now() - start >= rule.sample_at_most_s * len(trials)
        wanting = [name for name in going if not is_enough(kept[name], rule, out_of_time)]
        if not wanting:
            return {name: Samples(tuple(kept[name]), name in settled) for name in trials}
        # Until time is up, subjects with enough samples keep running too, so that all are timed
        # under the same conditions.
        if out_of_time:
            going = wanting
