"""Which changes to files `check --watch` takes for saves, and which ops they reach."""

import json
import os
import subprocess
import sys
import time

import pytest
from projects import write

from kernelgauge.model.errors import UsageError
from kernelgauge.tools.watch.recording import LOG_VARIABLE, LoggedUse
from kernelgauge.tools.watch.saves import Saves
from kernelgauge.tools.watch.stamps import stamp_of
from kernelgauge.tools.watch.uses import FileUses

pytest.importorskip("watchfiles")


class Project:
    def __init__(self, folder):
        self.root, self.outside = folder / "project", folder / "outside"
        write(self.root, {"a.py": "A = 1", "b.py": "B = 1", "marker.py": "", "sub/t.bin": "1"})
        write(self.outside, {"src/k.cu": '#include "../inc/k.h"', "inc/k.h": "1"})
        self.uses = FileUses(folder / "log")
        self.saves = Saves(self.uses)
        self.saves.watch([self.root])
        self.use("a", self.root / "a.py")
        self.use("b", self.root / "b.py")
        self.edit()

    def use(self, label, path, use=LoggedUse.READ):
        self.uses.add(label, use, str(path), stamp_of(str(path)))

    def edit(self):
        """All that was saved so far. Events come in order, so the marker's is the last."""
        marker, deadline = self.root / "marker.py", time.monotonic() + 60
        files, labels, reaches_all = set(), set(), False
        marker.write_text(marker.read_text() + "#")
        while marker not in files:
            assert time.monotonic() < deadline
            self.saves.look(thoroughly=True)
            edit = self.saves.take()
            files, labels = files | edit.files, labels | edit.labels
            reaches_all |= edit.reaches_all
        return {file.name for file in files - {marker}}, "all" if reaches_all else labels


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    yield made
    made.saves.close()


def test_a_save_by_rename_with_the_same_size_and_time_reaches_the_ops_that_used_the_file(project):
    file, status = project.root / "a.py", (project.root / "a.py").stat()
    write(project.root, {"4913": "", ".a.py.swp": "x", "a.py.new": "A = 2"})
    file.rename(project.root / "a.py~")
    (project.root / "a.py.new").rename(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert project.edit() == ({"a.py"}, {"a"})


@pytest.mark.parametrize("name", ["c.py", "pyproject.toml", "sub/t.bin", "new/deep/k.cuh"])
def test_new_code_settings_and_data_reach_all(project, name):
    write(project.root, {name: "22"})
    assert project.edit() == ({name.rpartition("/")[2]}, "all")
    (project.root / name).unlink()
    assert project.edit() == ({name.rpartition("/")[2]}, "all")


def test_a_folder_that_is_made_again_is_still_watched(project):
    (project.root / "sub/t.bin").unlink()
    (project.root / "sub").rmdir()
    write(project.root, {"sub/t.bin": "22"})
    project.edit()
    write(project.root, {"sub/t.bin": "333"})
    assert project.edit() == ({"t.bin"}, "all")


def test_prose_and_hidden_files_count_only_once_an_op_uses_them(project):
    write(project.root, {"README.md": "1", ".config/x.json": "1", "run.log": "1"})
    assert project.edit() == (set(), set())
    project.use("b", project.root / ".config/x.json")
    write(project.root, {".config/x.json": "22"})
    assert project.edit() == ({"x.json"}, {"b"})


def test_a_header_outside_the_folder_reaches_all(project):
    project.use("a", project.outside / "src/k.cu")
    project.edit()
    write(project.outside, {"inc/k.h": "22"})
    assert project.edit() == ({"k.h"}, "all")


def test_any_python_file_reaches_an_op_that_starts_processes(project):
    project.use("b", "/", LoggedUse.START)
    write(project.root, {"a.py": "A = 22"})
    assert project.edit() == ({"a.py"}, {"a", "b"})


def test_outputs_start_no_round_but_a_later_edit_to_one_of_an_ops_does(project):
    project.saves.outputs.add(project.root / "out.json")
    project.saves.begin_round()
    project.use("a", project.root / "tuned.json", LoggedUse.WRITE)
    write(project.root, {"out.json": "1", "tuned.json": "1", ".kernelgauge/x": "1"})
    assert project.edit() == (set(), set())
    project.saves.end_round()
    write(project.root, {"tuned.json": "22"})
    assert project.edit() == ({"tuned.json"}, "all")


def test_a_file_is_saved_only_once_it_is_closed(project):
    with (project.root / "screen.txt").open("w") as stream:
        print("PASSED", file=stream, flush=True)
        assert project.edit() == (set(), set())
    assert project.edit() == ({"screen.txt"}, "all")


def test_a_file_that_changes_in_every_round_lets_one_finish_in_doubt(project):
    ended = []
    for size in range(2, 6):
        project.saves.begin_round()
        write(project.root, {"sub/t.bin": "1" * size})
        ended.append(bool(project.edit()[0]))
        project.saves.end_round()
    assert (ended, project.saves.restless) == ([True] * 3 + [False], {project.root / "sub/t.bin"})
    assert project.saves.begin_round().reaches_all


def test_a_killed_build_leaves_no_lock_and_no_compiler(project):
    write(project.outside, {"lock": "", "released/lock": ""})
    others = str(project.outside / "released/lock")
    entries = [("start", "/"), ("lock", str(project.outside / "lock"))]
    entries += [("lock", others), ("unlock", others)]
    project.uses.log.write_text("".join(json.dumps(["a", *entry, ""]) + "\n" for entry in entries))
    environment = os.environ | {LOG_VARIABLE: str(project.uses.log)}
    command = [sys.executable, "-c", "print(flush=True); import time; time.sleep(60)"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as compiler:
        compiler.stdout.readline()
        project.uses.clean_up()
        assert compiler.wait() == -9
    assert [str(file) for file in project.outside.rglob("lock")] == [others]


def test_a_missing_library_gets_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "watchfiles", None)
    with pytest.raises(UsageError, match="pip install watchfiles"):
        Saves(FileUses(tmp_path / "log"))
