import gc
import shutil
from dataclasses import replace

import pytest
from run_files import CARD, cost, night_run, noisy, timing, write_pytest_benchmark, write_times

from kernelgauge.reports import ReportError
from kernelgauge.reports.store.history import Lane, load_history
from kernelgauge.reports.store.runfile import record
from kernelgauge.reports.verdicts.assess import assess_folder

OTHER = replace(CARD, gpu="Other GPU")


def shard(folder, night, index, minutes=0, launches=1, **fields):
    costs = (cost("launches", launches, op=f"op{index}"),)
    record(night_run(night, minutes + index, shard=f"{index}/2", costs=costs, **fields), folder)


def test_the_shards_of_a_night_are_one_run(tmp_path):
    for night in range(3):
        shard(tmp_path, night, 1, commit="same")
        shard(tmp_path, night, 2, commit="same", machine=replace(CARD, cpu="Another CPU"))
    outcome = assess_folder(tmp_path)
    assert (outcome.run_count, outcome.counts["unchanged"], outcome.exit_code) == (3, 2, 0)


def test_an_absent_shard_is_no_pass(tmp_path):
    for night, index in [(0, 1), (0, 2), (1, 2)]:
        shard(tmp_path, night, index)
    outcome = assess_folder(tmp_path)
    assert (outcome.exit_code, outcome.unchecked) == (3, ("the last run lacks shard 1/2",))
    assert outcome.counts["missing"] == 1
    assert assess_folder(tmp_path, shards_pending=True).exit_code == 0


def test_a_shard_that_is_run_again_replaces_itself(tmp_path):
    for night, index in [(0, 1), (0, 2), (1, 1)]:
        shard(tmp_path, night, index)
    shard(tmp_path, 1, 2, launches=5)
    assert assess_folder(tmp_path).exit_code == 1
    shard(tmp_path, 1, 2, minutes=60)
    outcome = assess_folder(tmp_path)
    assert (outcome.run_count, outcome.exit_code) == (2, 0)


def test_an_empty_shard_counts_as_present(tmp_path):
    shard(tmp_path, 0, 1)
    record(night_run(0, 5, shard="2/2"), tmp_path)
    assert assess_folder(tmp_path).exit_code == 0


def test_hardware_is_kept_apart(tmp_path):
    write_times(tmp_path, {"op": noisy([1] * 12)})
    write_times(tmp_path, {"op": noisy([3] * 6)}, first=8, machine=OTHER)
    rows = assess_folder(tmp_path).rows
    assert {(row.hardware, row.verdict) for row in rows} == {
        ("Test GPU", "unchanged"),
        ("Other GPU", "unchanged"),
    }


def test_the_only_series_of_a_clock_can_go_missing(tmp_path):
    write_times(tmp_path, {"op": noisy([1] * 8)})
    record(night_run(8, costs=(cost("launches", 1),)), tmp_path)
    assert [row.verdict for row in assess_folder(tmp_path).rows] == ["missing", "new"]


def test_retired_hardware_gates_nothing(tmp_path):
    write_times(tmp_path, {"op": noisy([1] * 8 + [2] * 4)})
    write_times(tmp_path, {"op": noisy([1] * 3)}, first=12, machine=OTHER)
    assert assess_folder(tmp_path).exit_code == 1
    write_times(tmp_path, {"op": noisy([1] * 3)}, first=30, machine=OTHER)
    outcome = assess_folder(tmp_path)
    assert outcome.exit_code == 0
    assert outcome.rows[0].reason == "this hardware was last seen on 2026-01-12, as regressed"
    assert "times on Test GPU end on 2026-01-12" in outcome.notes[0]


def test_bad_files_are_named_and_passed_over(tmp_path):
    clean = assess_folder(write_times(tmp_path, {"op": noisy([1] * 8 + [2] * 4)}))
    sample = next(tmp_path.iterdir()).read_bytes()
    bad = {
        "cut.json": sample[:99],
        "empty.json": b"",
        "list.json": b"[1]",
        "deep.json": b"[" * 100_000,
        "binary.json": bytes(range(256)),
        "newer.json": sample.replace(b'"version":1', b'"version":2'),
        "notes.txt": b"hello",
    }
    for name, content in bad.items():
        (tmp_path / name).write_bytes(content)
    outcome = assess_folder(tmp_path)
    assert outcome.rows == clean.rows
    assert [name for name in bad if not any(name in line for line in outcome.skipped)] == []


def test_a_history_of_nothing_usable_is_an_error(tmp_path):
    (tmp_path / "empty.json").touch()
    with pytest.raises(ReportError, match=r"no usable run file\n.*empty.json: the file is empty"):
        assess_folder(tmp_path)


def test_copies_of_an_outlying_night_are_one_night(tmp_path):
    write_times(tmp_path, {"op": noisy([1] * 10 + [2])})
    last = max(tmp_path.iterdir())
    for copy in "abc":
        shutil.copy(last, tmp_path / f"{copy}.json")
    assert assess_folder(tmp_path).run_count == 11


def test_each_night_keeps_its_own_costs_and_shares_those_that_repeat(tmp_path):
    for night, launches in enumerate([1, 1, 2, 1]):
        costs = (cost("launches", launches), cost("flops", 9, op="other"), cost("flops", 7))
        record(night_run(night, costs=costs), tmp_path)
    lane = Lane("costs", CARD.gpu)
    nights = [list(night.figures[lane].values()) for night in load_history(tmp_path).nights]
    values = [[costs[0].value for costs in night] for night in nights]
    assert values == [[1, 7, 9], [1, 7, 9], [2, 7, 9], [1, 7, 9]]
    assert all(night[1] is nights[0][1] for night in nights)


def test_the_garbage_collector_runs_again_after_an_error(tmp_path):
    with pytest.raises(ReportError):
        load_history(tmp_path)
    assert gc.isenabled()


def test_one_branch(tmp_path):
    for night, branch in enumerate(["main", "try", "main"]):
        record(night_run(night, branch=branch, timings=(timing("op", 1),)), tmp_path)
    assert assess_folder(tmp_path, branch="main").run_count == 2


@pytest.mark.parametrize("difference", ["cpu", "node"])
def test_saved_pytest_benchmark_runs_of_two_machines(tmp_path, difference):
    for machine, shape in {"a": [1] * 16, "b": [3] * 12 + [3.6] * 4}.items():
        for night, value in enumerate(noisy(shape)):
            path = tmp_path / ".benchmarks" / machine / f"{99 - night:04}_saved.json"
            write_pytest_benchmark(path, night, {"t": value}, night % 2, **{difference: machine})
    outcome = assess_folder(tmp_path)
    assert [row.verdict for row in outcome.rows] == ["regressed", "unchanged"]
    assert outcome.rows[0].onset.by_commit == "c012"


def test_throwaway_runners_share_one_series(tmp_path):
    for night, value in enumerate(noisy([1] * 12 + [1.3] * 4)):
        write_pytest_benchmark(tmp_path / f"{night}.json", night, {"t": value}, node=f"vm{night}")
    assert [row.verdict for row in assess_folder(tmp_path).rows] == ["regressed"]
