"""Series are followed through renames, and those that cannot be followed leave a run unchecked."""

from pathlib import Path

import pytest
from run_files import cli, cost, night_run, timing

from kernelgauge.cli.run import _selection
from kernelgauge.reports.store.runfile import record
from kernelgauge.reports.store.schema import CheckRecord
from kernelgauge.reports.verdicts.assess import assess_folder, compare_runs


def op(name, workload="n=8", passes=1, kernel="k", size=1000, **fields):
    place = {"op": name, "workload": workload, **fields}
    return [
        cost("launches", 1, parts={kernel: 1}, **place),
        cost("bytes_read", passes * size, least=size, **place),
    ]


OTHER = op("other", "m=3", kernel="other", size=77)


def nights(*sides, **fields):
    return [
        record(night_run(night, costs=(*costs, *OTHER), **fields), Path("history"))
        for night, costs in enumerate(sides)
    ]


def codes(*files):
    return compare_runs(files[0], files[-1]).exit_code, assess_folder(Path("history")).exit_code


@pytest.mark.parametrize(
    "change",
    [
        {"name": "norm", "workload": "n=8, flag=False"},
        {"name": "norm", "workload": "shape=(2, 3), n=8"},
        {"name": "norm", "workload": "rows=8"},
        {"name": "rms_norm"},
        {"name": "rms_norm", "kernel": "renamed"},
        {"name": "rms_norm", "workload": "n=8, flag=False"},
    ],
)
@pytest.mark.parametrize(("passes", "code"), [(1, 0), (3, 1)])
def test_a_series_is_followed(in_tmp, change, passes, code):
    assert codes(*nights(op("norm"), op(**change, passes=passes))) == (code, code)


@pytest.mark.parametrize(
    "after",
    [
        [],
        op("norm", "n=9"),
        op("norm", "n=8, batch=4", size=4000),
        op("norm", dtype="float16"),
        op("norm")[:1],
        op("gelu", kernel="gelu", size=500),
    ],
)
def test_what_cannot_be_matched_is_unchecked_until_it_is_waived(in_tmp, after):
    base, new = nights(op("norm"), after)
    assert codes(base, new) == (3, 3)
    assert "that it had before cannot be matched" in compare_runs(base, new).unchecked[0]
    assert cli("accept", "history", "norm", "--reason=dropped").exit_code == 0
    assert assess_folder(Path("history")).exit_code == 0
    assert cli("compare", base, new, "--waive=norm", "--reason=dropped").exit_code == 0
    assert cli("compare", base, new).exit_code == 0


def test_a_loss_does_not_expire_and_an_acceptance_covers_only_one(in_tmp):
    nights(op("norm"), *[[]] * 35)
    assert cli("report", "history").exit_code == 3
    cli("accept", "history", "norm", "--reason=dropped")
    for night, costs in ((40, op("norm")), (41, [])):
        record(night_run(night, costs=(*costs, *OTHER)), Path("history"))
    assert cli("report", "history").exit_code == 3


def test_a_waiver_of_a_loss_covers_no_regression(in_tmp):
    base, gone, worse = nights(op("norm"), [], op("norm", passes=2))
    cli("compare", base, gone, "--waive=norm", "--reason=dropped")
    assert codes(base, worse) == (1, 1)


def test_the_policy_can_let_an_op_go(in_tmp):
    Path("pyproject.toml").write_text('[tool.kernelgauge.gate.ops.norm]\n"*" = "advisory"')
    assert cli("compare", *nights(op("norm"), [])).exit_code == 0


def test_of_two_successors_the_one_that_is_most_alike_is_taken(in_tmp):
    after = [*op("norm", "n=8, slow=True", passes=2), *op("norm", "n=8, slow=False")]
    assert codes(*nights(op("norm"), after)) == (0, 0)


def test_an_op_that_was_already_there_takes_no_ones_place(in_tmp):
    twin = op("twin", passes=2)
    assert codes(*nights([*op("norm"), *twin], twin)) == (3, 3)


def test_an_op_that_fails_is_not_taken_for_renamed(in_tmp):
    record(night_run(0, costs=tuple(op("norm"))), "history")
    failed = (CheckRecord(op="norm", status="failed"),)
    record(night_run(1, costs=tuple(op("twin", passes=2)), checks=failed), "history")
    assert assess_folder(Path("history")).regressions == []


def test_a_history_is_followed_through_several_names_and_back(in_tmp):
    nights(op("a"), op("b"), op("b", passes=2), op("c", "n=8, x=1", passes=2), op("a", passes=2))
    outcome = assess_folder(Path("history"))
    [row] = outcome.regressions
    assert (row.series.op, row.onset.by_commit, outcome.unchecked) == ("a", "c002", ())


def test_an_acceptance_outlives_a_rename(in_tmp):
    nights(op("norm"), op("norm", passes=2))
    cli("accept", "history", "norm", "--reason=meant")
    record(night_run(2, costs=(*op("rms_norm", passes=2), *OTHER)), Path("history"))
    assert cli("report", "history").exit_code == 0


def test_times_follow_their_op(in_tmp):
    files = []
    for night, (name, seconds) in enumerate([("norm", 1), ("rms_norm", 2)]):
        times = (timing(name, seconds, 1.01 * seconds, 0.99 * seconds, workload="n=8"),)
        files.append(record(night_run(night, costs=tuple(op(name)), timings=times), "history"))
    assert codes(*files) == (1, 1)


def test_a_run_of_other_ops_loses_nothing_and_renames_nothing(in_tmp):
    record(night_run(0, costs=tuple(op("rms_norm")), selection="rms_norm"), "history")
    record(night_run(1, costs=tuple(op("layer_norm", passes=2)), selection="layer_norm"), "history")
    assert assess_folder(Path("history")).exit_code == 0


def test_a_run_with_no_costs_left_has_lost_them(in_tmp):
    versions = {"kernelgauge": "0.1.0"}
    record(night_run(0, costs=tuple(op("norm")), versions=versions), "history")
    fallback = (timing("norm", 1, clock="wall", workload="n=8"),)
    record(night_run(1, timings=fallback, versions=versions), "history")
    assert assess_folder(Path("history")).exit_code == 3


def test_a_glob_stays_one_selection_as_its_files_come_and_go(in_tmp):
    for name in "abc":
        Path(f"{name}.py").touch()
    both = _selection({"targets": ["a.py", "b.py"]})
    assert both == _selection({"targets": ["./a.py", "c.py"], "seed": 1})
    assert both != _selection({"targets": ["a.py"]})
    assert both != _selection({"targets": ["a.py", "b.py"], "dtype": ["bf16"]})
