import numpy as np
import pytest
from run_files import by_op, night_run, noisy, timing, write_nights, write_times

from kernelgauge.reports.store.runfile import record
from kernelgauge.reports.verdicts.assess import assess_folder
from kernelgauge.reports.verdicts.changepoints import fit_levels

NAN = float("nan")


def judge(folder, shape, sigma=0.02, **options):
    """The row of a series of that shape, among ten steady ones."""
    series = {f"steady_{i}": noisy([1] * len(shape), sigma, i + 1) for i in range(10)}
    outcome = assess_folder(write_times(folder, {"op": noisy(shape, sigma), **series}), **options)
    assert all(row.series.op == "op" for row in outcome.regressions)
    assert outcome.exit_code == (3 if np.isnan(shape[-1]) else bool(outcome.regressions))
    return by_op(outcome)["op"]


@pytest.mark.parametrize(
    ("shape", "verdict"),
    [
        ([1] * 30, "unchanged"),
        ([1] * 30 + [1.12] * 3, "regressed"),
        ([1] * 30 + [1.06] * 10, "regressed"),
        ([1] * 4 + [1.3] * 3, "regressed"),
        ([1] * 10 + [1.2] * 80, "regressed"),
        ([1] * 30 + [3], "inconclusive"),
        ([1] * 30 + [3, 3], "inconclusive"),
        ([1] * 20 + [3] + [1] * 10, "unchanged"),
        ([1] * 30 + [1.3, 1.3, 0.5, 1.3, 1.3], "regressed"),
        ([1] * 20 + [1.3] * 10 + [1], "regressed"),
        ([1] * 20 + [0.8] * 5, "improved"),
        ([1] * 20 + [0.8] * 40, "unchanged"),
        ([1] * 20 + [1.3] * 8 + [1] * 3, "improved"),
        ([1] * 20 + [1.4] * 8 + [1.2] * 8, "regressed"),
        ([1] * 20 + [0.7] * 10 + [0.85] * 8, "regressed"),
        ([1] * 20 + [0.7] * 4 + [1] * 10, "unchanged"),
        ([1, 1, 2], "inconclusive"),
        ([1] * 60 + [1.6, 1.3, 1.5], "inconclusive"),
        ([1] * 60 + [1.3, 1.3, 1.3, 1, 1], "unchanged"),
        (([1] * 12 + [1.3] * 9) * 2, "regressed"),
        (([1] * 12 + [1.3] * 9) * 3, "inconclusive"),
        ([NAN] * 9 + [1], "new"),
        ([1] * 9 + [NAN], "missing"),
        ([1, NAN] * 10 + [1.3, NAN, 1.3, 1.3], "regressed"),
    ],
)
def test_verdicts(tmp_path, shape, verdict):
    assert judge(tmp_path, shape).verdict == verdict


def test_a_step_has_its_size_interval_and_commits(tmp_path):
    row = judge(tmp_path, [1] * 30 + [1.2] * 6)
    assert 0.15 < row.interval[0] < 0.2 < row.interval[1] < 0.25
    assert (row.onset.after_commit, row.onset.by_commit, row.onset.drift) == ("c029", "c030", False)


def test_slow_drift(tmp_path):
    row = judge(tmp_path, np.linspace(1, 1.12, 80))
    assert (row.verdict, row.onset.drift) == ("regressed", True)
    assert row.change == pytest.approx(0.12, abs=0.03)


def test_small_steps_add_up(tmp_path):
    row = judge(tmp_path, np.repeat([1, 1.02, 1.04, 1.06], 15), sigma=0.002)
    assert (row.verdict, round(row.change, 2)) == ("regressed", 0.06)


def test_a_regression_that_returns_is_blamed_on_its_return(tmp_path):
    row = judge(tmp_path, [1] * 15 + [1.4] * 8 + [1] * 8 + [1.2] * 5)
    assert (row.verdict, row.onset.by_commit) == ("regressed", "c031")


@pytest.mark.parametrize(("threshold", "verdict"), [(0.05, "regressed"), (0.15, "unchanged")])
def test_threshold(tmp_path, threshold, verdict):
    assert judge(tmp_path, [1] * 20 + [1.1] * 10, threshold=threshold).verdict == verdict


def test_equal_values_are_no_proof_of_a_tiny_change(tmp_path):
    assert judge(tmp_path, [1] * 10 + [1.001] * 5, sigma=0, threshold=0).verdict == "unchanged"


def test_a_series_too_noisy_to_tell_is_not_called_unchanged(tmp_path):
    assert judge(tmp_path, [1] * 12, sigma=0.4).verdict == "inconclusive"


def test_a_second_mode_is_no_step(tmp_path):
    shape = np.ones(34)
    shape[[3, 9, 10, 17, 24, 31, 32, 33]] = 1.2
    assert judge(tmp_path, shape).verdict != "regressed"


def test_a_change_of_version_is_marked(tmp_path):
    write_times(tmp_path, {"op": noisy([1] * 10)}, versions={"driver": "550"})
    write_times(tmp_path, {"op": noisy([1.3] * 5)}, first=10, versions={"driver": "570"})
    assert assess_folder(tmp_path).rows[0].onset.environment == ("driver 550 → 570",)


@pytest.mark.parametrize(
    ("slower", "machine", "verdict"),
    [(1.4, 1, "unchanged"), (2.2, 2, "inconclusive"), (2.2, 1, "regressed")],
)
def test_host_time_must_outrun_its_yardstick(tmp_path, slower, machine, verdict):
    times, sticks = noisy([1] * 10 + [slower] * 10), [1] * 10 + [machine] * 10
    nights = [
        [timing("op", time, clock="host", yardstick=(stick,))]
        for time, stick in zip(times, sticks, strict=True)
    ]
    assert assess_folder(write_nights(tmp_path, "timings", nights)).rows[0].verdict == verdict


def test_wall_time_is_not_blamed_when_the_reference_slows_too(tmp_path):
    nights = [
        [
            timing("op", time, clock="wall"),
            timing("op", 2 * time, clock="wall", subject="reference"),
        ]
        for time in noisy([1] * 10 + [1.3] * 10)
    ]
    (row,) = assess_folder(write_nights(tmp_path, "timings", nights)).rows
    assert row.verdict == "inconclusive"
    assert "the reference moved" in row.reason


@pytest.mark.parametrize(
    ("shape", "code"),
    [
        ([1, 3], 1),
        ([1, 1.2], 0),
        ([1] * 8 + [3], 0),
        ([1] * 8 + [3, 3], 1),
        ([1] * 6 + [3, 7, 4], 1),
    ],
)
def test_several_processes_shorten_the_wait_for_an_overwhelming_change(tmp_path, shape, code):
    nights = [[timing("op", time, 1.01 * time, 0.99 * time)] for time in noisy(shape)]
    assert assess_folder(write_nights(tmp_path, "timings", nights)).exit_code == code


def test_flagged_times_are_no_evidence(tmp_path):
    write_times(tmp_path, {"op": noisy([1] * 10)})
    for night in range(10, 15):
        record(night_run(night, timings=(timing("op", 1e-6, flags=("cached",)),)), tmp_path)
    assert assess_folder(tmp_path).rows[0].verdict == "inconclusive"


@pytest.mark.parametrize("nights", [8, 35])
def test_unchanged_suites_seldom_change_level(nights):
    rng, alarms = np.random.default_rng(nights), 0
    for _ in range(20):
        logs = rng.normal(0, 0.02, (100, nights))
        logs[:15] += 0.1 * (rng.random((15, nights)) < 0.3)
        logs[15:30] += 0.3 * (rng.random((15, nights)) < 0.04)
        alarms += any(fit.levels[-1].value > fit.levels[0].value for fit in fit_levels(list(logs)))
    assert alarms <= 1
