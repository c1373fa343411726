import json

import numpy as np
import pytest
from run_files import night_run, noisy, write_pytest_benchmark, write_times

from kernelgauge.reports.render.items import items_of
from kernelgauge.reports.store.runfile import record
from kernelgauge.reports.store.schema import Timing
from kernelgauge.reports.verdicts.assess import assess_folder, compare_runs


def compare(folder, before, after):
    """Each side has a series' fastest sample and its median, for one process."""

    def run(night, side):
        timings = (
            Timing(op=f"op{at}", samples=((least, middle, middle),))
            for at, (least, middle) in enumerate(side)
        )
        return record(night_run(night, timings=tuple(timings)), folder)

    return compare_runs(run(0, before), run(1, after))


def test_a_saved_run_is_judged_by_its_minimum(tmp_path):
    base, new = (write_pytest_benchmark(tmp_path / f"{n}.json", n, {"a": 1 + n}) for n in (0, 1))
    assert compare_runs(base, new).exit_code == 1
    document = json.loads(new.read_text())
    document["benchmarks"][0]["stats"]["min"] = 1.03
    new.write_text(json.dumps(document))
    assert compare_runs(base, new).exit_code == 0


@pytest.mark.parametrize(
    ("seconds", "load", "slower", "code"),
    [(1e-4, 1, 2, 1), (1e-4, 8, 2, 0), (1e-4, 8, 3, 1), (0.1, 8, 3, 0), (0.1, 8, 30, 1)],
)
def test_a_busy_machine_raises_the_bar(tmp_path, seconds, load, slower, code):
    others = [(1e-4, 1e-4)] * 8 + [(2e-3, 2e-3 * load)] * 3
    outcome = compare(tmp_path, *([(seconds * k, seconds * k), *others] for k in (1, slower)))
    assert outcome.exit_code == code
    assert code or "the machine was busy" in items_of(outcome)[0].title


@pytest.mark.parametrize(("shift", "code"), [(1.9, 0), (4, 1)])
def test_all_series_shift_between_two_runs(tmp_path, shift, code):
    outcome = compare(tmp_path, *([(k, k)] * 10 for k in (1, shift)))
    assert outcome.exit_code == code
    assert code or [one.title[:29] for one in items_of(outcome)] == [
        "all series moved +90% at once"
    ]


@pytest.mark.parametrize(("clock", "regressed"), [("wall", 1), ("device", 12)])
def test_all_series_shift_in_a_history_and_one_doubles(tmp_path, clock, regressed):
    machine = np.repeat([1, 1.12], 15)
    series = {f"op{at}": noisy(machine, seed=at) for at in range(12)}
    series["op0"][-8:] *= 2
    outcome = assess_folder(write_times(tmp_path, series, clock=clock))
    assert (len(outcome.regressions), outcome.regressions[0].series.op) == (regressed, "op0")
    assert sum(not one.op for one in items_of(outcome)) == (clock == "wall")


@pytest.mark.parametrize("slow", [1.25, 3])
@pytest.mark.parametrize(("spared", "verdict"), [(True, "inconclusive"), (False, "regressed")])
def test_in_a_history_the_fastest_runs_must_follow(tmp_path, slow, spared, verdict):
    times = noisy([1] * 10 + [slow] * 10 + [slow**0.3 if spared else slow] + [slow] * 9)
    assert (
        assess_folder(write_times(tmp_path, {"op": times}, clock="wall")).rows[0].verdict == verdict
    )
