import itertools
import random
from statistics import median

import pytest
from fake_device import FakeClock

from kernelgauge.measure.timing.clock import CpuClock, TimedCall
from kernelgauge.measure.timing.sampler import sample
from kernelgauge.measure.timing.stopping import Rule, uncertainty

RULE = Rule()


def noisy(seconds, spread, seed=0):
    rng = random.Random(seed)
    return TimedCall(lambda: seconds * rng.lognormvariate(0, spread))


def test_warm_up_lasts_until_the_times_stop_falling():
    calls = itertools.count()
    cold = TimedCall(lambda: 1e-3 * (1 + 3 * 0.95 ** next(calls)))
    result = sample({"cold": cold}, FakeClock(), RULE)["cold"]
    assert result.settled
    assert median(result.seconds) < 1.1e-3


def test_a_time_that_never_settles_is_marked_and_still_ends():
    calls = itertools.count()
    drifting = TimedCall(lambda: 1e-3 * 1.02 ** next(calls))
    assert not sample({"drifting": drifting}, FakeClock(), RULE)["drifting"].settled


def test_a_quiet_subject_stops_early_and_a_noisy_one_late():
    quiet = sample({"a": noisy(1e-3, 0.001)}, FakeClock(), RULE)["a"]
    loud = sample({"a": noisy(1e-3, 0.2)}, FakeClock(), RULE)["a"]
    assert len(quiet.seconds) < 30
    assert len(loud.seconds) >= RULE.max_samples


def test_the_budget_ends_sampling_of_a_long_noisy_call():
    result = sample({"a": noisy(0.1, 0.2)}, FakeClock(), RULE)["a"]
    assert len(result.seconds) == RULE.min_samples


def test_a_call_of_seconds_runs_only_a_few_times():
    clock = FakeClock()
    sample({"slow": TimedCall(lambda: 5.0), "fast": TimedCall(lambda: 2.0)}, clock, RULE)
    assert clock.elapsed == 7.0 * (1 + RULE.min_slow_samples)


def test_a_slow_subject_is_not_run_on_for_the_sake_of_a_fast_one():
    result = sample(
        {"slow": TimedCall(lambda: 5.0), "fast": TimedCall(lambda: 1e-3)}, FakeClock(), RULE
    )
    assert len(result["slow"].seconds) == RULE.min_slow_samples
    assert len(result["fast"].seconds) >= RULE.min_samples


def test_interleaving_keeps_the_ratio_on_a_machine_that_slows_down():
    clock = FakeClock()
    trials = {
        "one": TimedCall(lambda: 1e-3 * (1 + 5 * clock.elapsed + next(ticks) / 1e3)),
        "two": TimedCall(lambda: 2e-3 * (1 + 5 * clock.elapsed + next(ticks) / 1e3)),
    }
    ticks = itertools.count()
    result = sample(trials, clock, RULE)
    ratio = median(result["two"].seconds) / median(result["one"].seconds)
    assert ratio == pytest.approx(2, rel=0.01)


def test_no_subject_always_goes_first():
    order = []
    trials = {name: TimedCall(lambda name=name: order.append(name) or 1e-3) for name in "abc"}
    sample(trials, FakeClock(), RULE)
    assert set(order[::3]) == set("abc")


def test_the_interval_covers_the_true_median():
    rng = random.Random(0)
    draws = [[rng.lognormvariate(0, 0.1) for _ in range(40)] for _ in range(500)]
    covered = sum(abs(median(draw) - 1) <= uncertainty(draw) * median(draw) for draw in draws)
    assert 0.9 <= covered / len(draws) < 1


def test_a_cpu_clock_leaves_out_preparation_and_waiting_for_a_core():
    state = {"now": 0.0, "queued": 0.0}

    def spend(seconds, queued=0.0):
        state["now"] += seconds + queued
        state["queued"] += queued

    clock = CpuClock("wall", lambda: state["now"], lambda: state["queued"])
    assert clock.time([TimedCall(lambda: spend(1, queued=4), lambda: spend(100, queued=8))]) == [1]
