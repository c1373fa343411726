from dataclasses import replace

import numpy as np
import pytest
from run_files import CARD, by_op, cost, night_run, timing, write_pytest_benchmark

from kernelgauge.reports.store.runfile import record
from kernelgauge.reports.store.schema import Note
from kernelgauge.reports.verdicts.assess import compare_runs

STEADY = np.array([1, 1.01, 0.99, 1.005, 0.995])


def compare(folder, before, after, field="timings", **new):
    base = record(night_run(0, **{field: tuple(before)}), folder)
    return compare_runs(base, record(night_run(1, **{field: tuple(after)}, **new), folder))


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (STEADY, STEADY * 1.01, "unchanged"),
        (STEADY, STEADY * 1.1, "regressed"),
        (STEADY, STEADY * 0.85, "improved"),
        ([1, 1.3, 0.8], [1.2, 0.9, 1.5], "inconclusive"),
        ([1], [1.3], "inconclusive"),
        ([1, 1], [1.3, 1.3], "inconclusive"),
        ([1], [1], "inconclusive"),
        ([1], [2], "regressed"),
        ([1, 2.1], [2, 4], "inconclusive"),
    ],
)
def test_the_unit_of_evidence_is_the_process(tmp_path, before, after, verdict):
    outcome = compare(tmp_path, [timing("op", *before)], [timing("op", *after)])
    assert outcome.rows[0].verdict == verdict
    assert outcome.exit_code == (verdict == "regressed")


def test_scatter_among_the_series_counts_as_noise(tmp_path):
    shifts = np.random.default_rng(0).lognormal(0, 0.05, 100)
    shifts[0] = 1.4
    before = [timing(f"op{i}", *STEADY) for i in range(100)]
    after = [timing(f"op{i}", *STEADY * shift) for i, shift in enumerate(shifts)]
    assert [row.series.op for row in compare(tmp_path, before, after).regressions] == ["op0"]


def test_a_slowdown_of_everything_is_still_one(tmp_path):
    before, after = ([timing(f"op{i}", *STEADY * k) for i in range(20)] for k in (1, 1.15))
    assert len(compare(tmp_path, before, after).regressions) == 20


@pytest.mark.parametrize(
    ("slower", "machine", "code"), [(1.45, 1, 0), (2.5, 2, 0), (1, 0.4, 0), (2.5, 1, 1)]
)
def test_host_time_on_a_drifting_runner(tmp_path, slower, machine, code):
    before = timing("op", *STEADY, clock="host", yardstick=(1.0,))
    after = timing("op", *STEADY * slower, clock="host", yardstick=(machine,))
    assert compare(tmp_path, [before], [after]).exit_code == code


@pytest.mark.parametrize(("kernel", "reference", "code"), [(1.4, 1.35, 0), (1.4, 1, 1), (1, 3, 0)])
def test_the_reference_is_a_control_for_wall_time(tmp_path, kernel, reference, code):
    def run(*factors):
        pairs = zip(("kernel", "reference"), factors, strict=True)
        return [timing("op", *STEADY * k, clock="wall", subject=name) for name, k in pairs]

    assert compare(tmp_path, run(1, 1), run(kernel, reference)).exit_code == code


@pytest.mark.parametrize(("clock", "code"), [("host", 0), ("wall", 0), ("device", 1)])
def test_on_a_cpu_the_fastest_samples_must_slow_too(tmp_path, clock, code):
    before = timing("op", *STEADY, clock=clock)
    after = replace(before, samples=((1.0, 4.0, 4.0),) * 5)
    assert compare(tmp_path, [before], [after]).exit_code == code


def test_a_flagged_time_gets_no_verdict(tmp_path):
    after = timing("op", *STEADY / 9, flags=("work on a side stream",))
    (row,) = compare(tmp_path, [timing("op", *STEADY)], [after]).rows
    assert row.verdict == "inconclusive"
    assert "side stream" in row.reason


def test_times_on_different_hardware_are_not_compared(tmp_path):
    other = replace(CARD, gpu="Other GPU")
    outcome = compare(tmp_path, [timing("op", *STEADY)], [timing("op", *STEADY * 3)], machine=other)
    assert (outcome.exit_code, outcome.rows) == (3, ())
    assert "Test GPU, then Other GPU" in outcome.unchecked[0]


def test_costs_are_compared_on_any_hardware(tmp_path):
    before, after = [cost("launches", 1)], [cost("launches", 2)]
    assert compare(tmp_path, before, after, "costs", machine=replace(CARD, gpu="")).exit_code == 1


def test_nothing_in_common_is_no_pass(tmp_path):
    outcome = compare(tmp_path, [timing("old", 1)], [timing("fresh", 1)])
    assert {op: row.verdict for op, row in by_op(outcome).items()} == {
        "old": "missing",
        "fresh": "new",
    }
    assert outcome.exit_code == 3


@pytest.mark.parametrize(
    ("level", "in_base", "code"),
    [("finding", False, 1), ("finding", True, 0), ("unchecked", False, 3), ("info", False, 0)],
)
def test_a_change_is_blamed_for_the_notes_it_brings(tmp_path, level, in_base, code):
    notes = (Note(level=level, op="norm", kind="compile", message="does not fit sm_80"),)
    costs = (cost("launches", 1),)
    base = record(night_run(0, costs=costs, notes=notes * in_base), tmp_path)
    new = record(night_run(1, costs=costs, notes=notes), tmp_path)
    assert compare_runs(base, new).exit_code == code


@pytest.mark.parametrize("raw", [False, True])
def test_pytest_benchmark_files(tmp_path, raw):
    base = write_pytest_benchmark(tmp_path / "a.json", 0, {"a": 1, "b": 1}, raw)
    new = write_pytest_benchmark(tmp_path / "b.json", 1, {"a": 1.2, "b": 2}, raw, node="another")
    assert [row.series.op for row in compare_runs(base, new).regressions] == ["test_speed.py::b"]
