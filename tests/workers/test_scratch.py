"""What a killed run leaves is removed, and nothing else."""

import shutil
import subprocess
import sys
import tempfile

import pytest
from projects import commit, git, kernelgauge, write

from kernelgauge.workers.checkout import worktree_at
from kernelgauge.workers.git import Repository
from kernelgauge.workers.scratch import clear_abandoned, scratch_folder

HOLDER = """
import sys
from kernelgauge.workers.git import Repository
from kernelgauge.workers.checkout import worktree_at

with worktree_at(Repository.around("."), "HEAD") as folder:
    print(folder, flush=True)
    sys.stdin.read()
"""
WAITING_OP = """
import os, time
os.write(1, b"imported\\n")
time.sleep(600)
"""


@pytest.fixture
def temporary(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")  # A socket's path must be short.
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def project(tmp_path):
    write(root := tmp_path / "project", {"ops.py": WAITING_OP})
    commit(root, "first")
    return root


@pytest.fixture
def holder(project, temporary):
    """A living process that has a worktree."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], cwd=project, **pipes) as process:
        assert process.stdout.readline()
        yield process
        process.kill()


def worktrees(project):
    return Repository(project).worktrees()[1:]


def test_a_worktree_stays_while_its_run_lives_and_goes_after(project, temporary, holder):
    clear_abandoned()
    [tree] = worktrees(project)
    assert (tree / "ops.py").exists()
    holder.kill()
    holder.wait()
    with scratch_folder():
        assert worktrees(project) == []
    assert list(temporary.iterdir()) == []


def test_a_worktree_in_another_temporary_folder_goes_too(project, temporary, holder, monkeypatch):
    holder.kill()
    holder.wait()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary.parent))
    with worktree_at(Repository(project), "HEAD") as own:
        assert worktrees(project) == [own]
    assert (worktrees(project), list(temporary.iterdir())) == ([], [])


def test_nothing_of_the_users_is_removed(project, temporary, tmp_path):
    git(project, "worktree", "add", "--detach", temporary / "kernelgauge-mine/tree")
    git(project, "worktree", "add", "--detach", tmp_path / "unmounted")
    shutil.rmtree(tmp_path / "unmounted")
    with scratch_folder() as folder:
        shutil.copytree(folder, temporary / "kernelgauge-copy")
        shutil.copytree(folder, kept := tmp_path / "kept" / folder.name)
        (folder / "link").symlink_to(project)
        shutil.copytree(temporary / "kernelgauge-mine/tree", folder / "copy of a worktree")
    folder.symlink_to(kept)
    before = sorted(tmp_path.rglob("*"))
    clear_abandoned()
    assert sorted(tmp_path.rglob("*")) == before
    assert len(worktrees(project)) == 2


@pytest.mark.slow
def test_a_later_command_clears_all_that_a_killed_one_left(project, temporary):
    command = [sys.executable, "-m", "kernelgauge", "check", "ops.py"]
    with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"imported\n"
        process.kill()
    left = list(temporary.glob("pymp-*"))
    assert left
    kernelgauge(project, "check", "--device=nowhere")
    assert not any(folder.exists() for folder in left)


@pytest.mark.slow
def test_a_temporary_folder_may_be_too_long_for_a_socket(tmp_path, monkeypatch):
    (folder := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    code, output = kernelgauge(tmp_path, "check", "--device=nowhere")
    assert (code, "--device must be" in output) == (2, True), output
