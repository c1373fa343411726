"""Time several subjects in turns, so that a drifting machine affects them all alike."""

from collections.abc import Mapping
from dataclasses import dataclass

from kernelgauge.measure.timing.clock import Clock, TimedCall
from kernelgauge.measure.timing.stopping import Rule, is_enough, is_warm, samples_in_budget

# A GPU clock waits for the device once a batch, so a batch holds many short calls.
_BATCH_S = 0.02
_MOST_IN_BATCH = 10  # for each subject
_LEAST_COST_S = 1e-9


@dataclass(frozen=True)
class Samples:
    seconds: tuple[float, ...]
    settled: bool  # False if warm-up ran out of time while the times still drifted


class _Turns:
    """Each subject has a budget of its own. Their runs are spread so that all use it up together.

    So a slow subject runs seldom, and all are still timed over the same stretch.
    """

    def __init__(self, trials: Mapping[str, TimedCall], clock: Clock) -> None:
        self._trials, self._clock = trials, clock
        self.seconds: dict[str, list[float]] = {name: [] for name in trials}
        self.spent = dict.fromkeys(trials, 0.0)  # its runs, and a share of the untimed work

    def cost(self, name: str) -> float:
        return max(self.spent[name] / max(len(self.seconds[name]), 1), _LEAST_COST_S)

    def add_batch(self, wanted: Mapping[str, float]) -> None:
        """`wanted` has the number of runs that each subject is to have in the end."""
        names, counts = list(wanted), {name: len(self.seconds[name]) for name in wanted}

        def turn(name: str) -> tuple[float, int]:
            rotation = (names.index(name) - counts[name]) % len(names)  # none always goes first
            return (counts[name] + 0.5) / wanted[name], rotation

        order = [name for name in names if not counts[name]]
        # A subject's cost is unknown until it has run, so first runs make a batch of their own.
        planned_s = _BATCH_S if order else 0.0
        while planned_s < _BATCH_S and len(order) < _MOST_IN_BATCH * len(names):
            order.append(name := min(names, key=turn))
            counts[name] += 1
            planned_s += self.cost(name)
        start = self._clock.now()
        seconds = self._clock.time([self._trials[name] for name in order])
        untimed = max(self._clock.now() - start - sum(seconds), 0) / len(order)
        for name, sample in zip(order, seconds, strict=True):
            self.seconds[name].append(sample)
            self.spent[name] += sample + untimed


def sample(trials: Mapping[str, TimedCall], clock: Clock, rule: Rule) -> dict[str, Samples]:
    """Warm up until every subject is stable, then sample until each median is well known.

    Each trial must have run once already: compilation is no part of warm-up's budget.
    """
    settled, turns = _warm_up(trials, clock, rule), _Turns(trials, clock)
    seconds = turns.seconds
    # A subject with enough samples keeps running until all have.
    while not all(
        is_enough(seconds[name], rule, turns.spent[name] >= rule.sample_at_most_s)
        for name in trials
    ):
        turns.add_batch({name: samples_in_budget(turns.cost(name), rule) for name in trials})
    return {
        name: Samples(tuple(seconds[name][: rule.max_samples]), name in settled) for name in trials
    }


def _warm_up(trials: Mapping[str, TimedCall], clock: Clock, rule: Rule) -> set[str]:
    """Warm up each subject, and return those whose times settled."""
    turns, going, settled = _Turns(trials, clock), list(trials), set[str]()
    while set(going) - settled:
        turns.add_batch(dict.fromkeys(going, 1))
        if sum(turns.spent.values()) >= rule.warm_at_least_s:
            settled |= {name for name in going if is_warm(turns.seconds[name], rule)}
        going = [name for name in going if turns.spent[name] < rule.warm_at_most_s]
    # A slow subject may have too few runs to show a drift, or to rule one out.
    return settled | {name for name in trials if len(turns.seconds[name]) < 2 * rule.window}
