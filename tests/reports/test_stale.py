"""A run that cannot be read makes the verdict unchecked, unless later runs supersede it."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from run_files import CARD, cli, cost, night_run, write_pytest_benchmark

from kernelgauge.reports.store.runfile import record
from kernelgauge.reports.store.schema import UNREACHED, Note
from kernelgauge.reports.verdicts.assess import assess_folder

OTHER = replace(CARD, gpu="Other GPU")
KEEP_THE_HEAD = {
    "cut": lambda data: data[:-5],
    "zeroed tail": lambda data: data[:-40] + bytes(40),
    "wrong type": lambda data: data.replace(b'"launches"', b"7"),
    "newer": lambda data: data.replace(b'"version":1', b'"version":2'),
}
LOSE_THE_HEAD = {
    "empty": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "cut early": lambda data: data[:20],
    "pointer": lambda data: b"version 1\noid sha256:00\nsize 900\n",
    "hole": lambda data: data[:23] + data[data.index(b"T02") :],
    "wrong format": lambda data: data.replace(b"kernelgauge-run", b"kernelgauge-rum"),
}
DAMAGE = KEEP_THE_HEAD | LOSE_THE_HEAD


def add(folder, night, minutes=0, launches=1, ops=("norm",), **fields):
    costs = tuple(cost("launches", launches, op=op) for op in ops)
    return record(night_run(night, minutes, costs=costs, **fields), folder)


def spoil(path, how="cut", name=None):
    path.write_bytes(DAMAGE[how](path.read_bytes()))
    return path.rename(path.with_name(name or path.name))


def blocks(folder, path, **options):
    """Whether the file makes the verdict unchecked. It must be named either way."""
    outcome = assess_folder(folder, **options)
    assert any(str(path) in line for line in outcome.skipped)
    is_blamed = any(str(path) in line for line in outcome.unchecked)
    assert outcome.exit_code == (3 if is_blamed else 0)
    return is_blamed


def test_report_does_not_pass_when_the_run_with_the_regression_is_cut_off(tmp_path):
    history, out = tmp_path / "history", tmp_path / "out"
    add(history, 0)
    newest = add(history, 1, launches=5)
    assert cli("report", history, "--out", out).exit_code == 1
    spoil(newest, name="last.json")
    result = cli("report", history, "--out", out)
    assert (result.exit_code, "last.json" in result.output) == (3, True)
    (sentence,) = json.loads((out / "report.json").read_bytes())["unchecked"]
    assert "last.json: not valid JSON" in sentence
    assert "remove it and measure again" in sentence


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("name", [None, "renamed.json"])
def test_a_damaged_run_counts_until_it_is_shown_to_be_old(tmp_path, how, name):
    add(tmp_path, 0)
    path = spoil(add(tmp_path, 1), how, name)
    os.utime(path, (0, 0))
    assert blocks(tmp_path, path)
    add(tmp_path, 2)
    assert blocks(tmp_path, path) == (name is not None and how in LOSE_THE_HEAD)


def test_nothing_is_accepted_while_the_last_run_is_lost(tmp_path):
    add(tmp_path, 0)
    add(tmp_path, 1, launches=5)
    lost = spoil(add(tmp_path, 2, launches=9))
    assert cli("accept", tmp_path, "norm", "--reason", "meant").exit_code == 3
    assert not (tmp_path / "accepted").exists()
    lost.unlink()
    assert cli("accept", tmp_path, "norm", "--reason", "meant").exit_code == 0


def test_a_standing_regression_still_exits_1(tmp_path):
    add(tmp_path, 0)
    add(tmp_path, 1, launches=5)
    spoil(add(tmp_path, 2))
    outcome = assess_folder(tmp_path)
    assert (outcome.exit_code, len(outcome.unchecked)) == (1, 1)


def test_an_old_name_does_not_hide_a_newer_run(tmp_path):
    old = add(tmp_path, 0)
    add(tmp_path, 1)
    old.unlink()
    assert blocks(tmp_path, spoil(add(tmp_path, 2), name=old.name))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("README.md", b"# Runs"),
        ("log.txt", b""),
        ("package.json", b'{"name": "left-pad", "version": 2}'),
        ("list.json", b"[1]"),
        ("cut.json", b'{"name": "left-pad", "vers'),
        ("report.json", b'{"format": "kernelgauge-report", "vers'),
        ("20270101T000000Z-0123456789ab.json", b'{"format": "kernelgauge-acceptance"}'),
    ],
)
def test_what_is_plainly_no_run_is_only_named(tmp_path, name, content):
    add(tmp_path, 0)
    (tmp_path / name).write_bytes(content)
    assert not blocks(tmp_path, tmp_path / name)


def test_a_pipe_is_not_opened(tmp_path):
    add(tmp_path, 0)
    os.mkfifo(tmp_path / "pipe.json")
    assert not blocks(tmp_path, tmp_path / "pipe.json")


def test_a_run_under_another_ending(tmp_path):
    add(tmp_path, 0)
    path = add(tmp_path, 1).rename(tmp_path / "tonight")
    assert blocks(tmp_path, path)
    packed = add(tmp_path, 2)
    assert blocks(tmp_path, spoil(packed, "zeroed", f"{packed.name}.gz"))


@pytest.mark.parametrize(("how", "name"), [("cut", "copy.json"), ("empty", None)])
def test_a_damaged_copy_of_the_last_run(tmp_path, how, name):
    (tmp_path / "backup").mkdir()
    copy = Path(shutil.copy(add(tmp_path, 0), tmp_path / "backup"))
    assert not blocks(tmp_path, spoil(copy, how, name))


def test_links(tmp_path):
    history, link = tmp_path / "history", tmp_path / "history/elsewhere"
    add(history, 0)
    (history / "up").symlink_to(tmp_path)
    link.symlink_to(tmp_path / "mounted")
    assert blocks(history, link)
    add(tmp_path / "mounted", 1, launches=5)
    assert assess_folder(history).exit_code == 1


def test_an_unreadable_file_and_folder(tmp_path, monkeypatch):
    """Permissions do not stop root, so the system's refusal is played."""
    add(tmp_path, 0)
    path, hidden = add(tmp_path, 1), add(tmp_path / "locked", 2)

    def refusing(function):
        def call(target, *args, **kwargs):
            if str(target) in (str(path), str(hidden.parent)):
                raise PermissionError(13, "Permission denied", str(target))
            return function(target, *args, **kwargs)

        return call

    monkeypatch.setattr(Path, "open", refusing(Path.open))
    monkeypatch.setattr(os, "scandir", refusing(os.scandir))
    assert blocks(tmp_path, path)
    assert blocks(tmp_path, hidden.parent)


@pytest.mark.parametrize("how", ["cut", "empty"])
def test_each_kind_of_hardware_has_its_own_last_run(tmp_path, how):
    add(tmp_path, 0, machine=OTHER)
    path = spoil(add(tmp_path, 1, machine=OTHER), how)
    add(tmp_path, 2)
    assert blocks(tmp_path, path)
    later = add(tmp_path, 3, machine=OTHER)
    assert not blocks(tmp_path, path)
    later.unlink()
    add(tmp_path, 30)  # the other card is out of service by now
    assert not blocks(tmp_path, path)


@pytest.mark.parametrize(("how", "expected"), [("cut", False), ("empty", True)])
def test_other_hardware_is_ruled_out_only_by_the_file_itself(tmp_path, how, expected):
    add(tmp_path, 0, machine=OTHER)
    path = spoil(add(tmp_path, 1), how)
    add(tmp_path, 2)
    assert blocks(tmp_path, path) == expected


def test_the_only_run_of_a_card(tmp_path):
    path = spoil(add(tmp_path, 0, machine=OTHER))
    add(tmp_path, 1)
    assert blocks(tmp_path, path)


@pytest.mark.parametrize(("how", "expected"), [("cut", False), ("empty", True)])
def test_branches(tmp_path, how, expected):
    add(tmp_path, 0, branch="main")
    path = spoil(add(tmp_path, 1, branch="try"), how)
    assert blocks(tmp_path, path, branch="main") == expected


def test_a_run_of_another_branch_supersedes_nothing(tmp_path):
    add(tmp_path, 0, branch="main")
    path = spoil(add(tmp_path, 1, branch="main"))
    add(tmp_path, 2, branch="try")
    assert blocks(tmp_path, path, branch="main")


@pytest.mark.parametrize("how", ["cut", "empty"])
def test_the_first_shard_of_the_last_night_is_not_merely_pending(tmp_path, how):
    path = spoil(add(tmp_path, 0, 0, ops="a", shard="1/2"), how)
    add(tmp_path, 0, 5, ops="b", shard="2/2")
    assert blocks(tmp_path, path, shards_pending=True)
    add(tmp_path, 0, 60, ops="a", shard="1/2")
    assert not blocks(tmp_path, path)


@pytest.mark.parametrize("how", ["cut", "empty"])
def test_the_second_attempt_at_a_shard(tmp_path, how):
    add(tmp_path, 0, 0, ops="a", shard="1/2")
    path = spoil(add(tmp_path, 0, 5, ops="a", shard="1/2"), how)
    add(tmp_path, 0, 9, ops="b", shard="2/2")
    assert blocks(tmp_path, path)


@pytest.mark.parametrize(("ops", "expected"), [("b", True), ("ab", False)])
def test_a_night_in_parts_that_are_not_numbered(tmp_path, ops, expected):
    add(tmp_path, 0, ops="ab")
    path = spoil(add(tmp_path, 1, 0, ops="a"))
    add(tmp_path, 1, 5, ops=ops)
    assert blocks(tmp_path, path) == expected


def test_a_run_that_skips_an_op_does_not_supersede_its_figures(tmp_path):
    add(tmp_path, 0, ops="ab")
    path = spoil(add(tmp_path, 1, ops="ab"))
    add(tmp_path, 2, ops="b", notes=(Note(level="info", kind=UNREACHED, op="a", message=""),))
    assert blocks(tmp_path, path)
    add(tmp_path, 3, ops="ab")
    assert not blocks(tmp_path, path)


@pytest.mark.parametrize("how", ["cut", "empty"])
@pytest.mark.parametrize("name", ["{0:04}_saved.json", "0001_abc_2026010{0}_015900.json"])
def test_saved_pytest_benchmark_runs(tmp_path, how, name):
    def save(night):
        return write_pytest_benchmark(tmp_path / name.format(night + 1), night, {"t": 1.0})

    save(0)
    path = save(1)
    path.write_bytes(path.read_bytes()[:-60] if how == "cut" else b"")
    assert blocks(tmp_path, path)
    save(2)
    assert not blocks(tmp_path, path)


def test_a_counter_that_is_not_in_order_of_time_shows_nothing(tmp_path):
    for number, night in [(2, 1), (3, 0)]:
        write_pytest_benchmark(tmp_path / f"{number:04}_saved.json", night, {"t": 1.0})
    (tmp_path / "0001_saved.json").touch()
    assert blocks(tmp_path, tmp_path / "0001_saved.json")
