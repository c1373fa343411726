"""`check --watch`, driven as a user would: save a file, and read the screen."""

import contextlib
import os
import py_compile
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from projects import TRITON, elementwise, kernelgauge, ops_in, write

from kernelgauge.check.results import DtypeResult
from kernelgauge.check.scheduler import CheckRun
from kernelgauge.check.settings import CheckSettings
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import OpRef
from kernelgauge.model.status import Failure
from kernelgauge.workers.catalog import OpSummary

pytest.importorskip("watchfiles")

PATIENCE_S = 300
DONE = "Done in"
OP = """
import kernelgauge as kg
kg.op(name="{name}", kernel={kernel}, reference=lambda x: x * 2, dtypes=["float32"])(
    lambda make: {{"x": make.tensor(5)}}
)
"""
HELPER = TRITON + "N = tl.constexpr({})\n@triton.jit\ndef scaled(x):\n    return x * N\n"
DOUBLE = elementwise("double", "scaled(x)", "from helper import scaled\n")
DOUBLE += OP.format(name="double", kernel="double")
# Its kernel waits, in silence, for as long as the test asks it to.
TABLE = """
import os, time
from pathlib import Path

def kernel(x):
    factor = float(Path(".factor").read_text())
    Path("calls.txt").write_text("an output of the op's")
    if os.system("test -e .hold") == 0:
        print("holding", flush=True)
        time.sleep(600)
    return x * factor
"""


class Watch:
    def __init__(self, process):
        self.process, self._lines = process, queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self.process.stdout:
            self._lines.put(line)
        self._lines.put(None)

    def until(self, beginning=DONE):
        text = ""
        while True:
            line = self._lines.get(timeout=PATIENCE_S)
            assert line is not None and "Traceback" not in line, text
            text += line
            if line.startswith(beginning):
                return text

    def interrupt(self):
        """The output ends only once each process that has it open is gone."""
        os.killpg(self.process.pid, signal.SIGINT)
        rest = "".join(iter(lambda: self._lines.get(timeout=PATIENCE_S), None))
        assert "Traceback" not in rest
        return self.process.wait(), rest


@contextlib.contextmanager
def watching(folder, *arguments, path=None, under=()):
    places = filter(None, [path and str(path), os.environ.get("PYTHONPATH")])
    with subprocess.Popen(
        [*under, sys.executable, "-P", "-m", "kernelgauge", "check", "--watch", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(places)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield Watch(process)
        finally:
            process.kill()


def save(file, text):
    """By rename, and with the old time, so that cached bytecode of the same size looks fresh."""
    new = Path(file.parent, ".new")
    new.write_text(text)
    if file.exists():
        os.utime(new, ns=(time.time_ns(), file.stat().st_mtime_ns))
    new.rename(file)


def test_a_session_from_a_failure_to_its_fix_and_on(tmp_path):
    project, library = tmp_path / "project", tmp_path / "library"
    other = OP.format(name="other", kernel='lambda x: x * float(open(".factor").read())')
    write(project, {"double.py": DOUBLE, "other.py": other, ".factor": "2"})
    write(library, {"helper.py": HELPER.format(2)})
    py_compile.compile(library / "helper.py")
    save(library / "helper.py", HELPER.format(3))
    with watching(project, ".", "--examples=2", "--json=out.json", path=library) as watch:
        assert "1 failed (double), 1 passed (other)" in watch.until()

        save(library / "helper.py", HELPER.format(4))
        text = watch.until()
        assert "it still fails" in text and "1 failed (double), 1 passed (other)" in text

        save(library / "helper.py", "def (")
        text = watch.until()
        assert "helper.py:1: syntax error" in text and "1 error (double.py), 1 passed" in text

        save(library / "helper.py", HELPER.format(2))
        text = watch.until()
        assert text.index("FIXED double") < text.index("PASSED double")
        assert "PASSED other" not in text and "2 passed (double, other)" in text

        save(project / ".factor", "3")
        text = watch.until()
        assert text.index("FAILING other") < text.index("FAILED other")
        assert "PASSED double" not in text
        assert ops_in(project / "out.json")["other"]["status"] == "failed"

        (project / "other.py").unlink()
        assert "\n1 passed (double)\n" in watch.until()

        save(project / "pyproject.toml", "[tool.kernelgauge]\nsead = 1")
        assert "did you mean seed?" in watch.until()
        assert ops_in(project / "out.json")["targets"]["status"] == "error"

        save(library / "helper.py", HELPER.format(5))
        watch.until()
        save(project / "pyproject.toml", "[tool.kernelgauge]\nseed = 1")
        assert "it still fails" in watch.until()
        assert watch.interrupt() == (1, "\nStopped: 1 failed (double)\n")


def test_an_op_that_has_failed_starts_no_further_search():
    op = OpSummary(OpRef("t", "t.py", None), "t.py", ("float32", "float16"), None, ())

    def failing(work, jobs, *, wanted, **options):
        while jobs:
            if wanted(job := jobs.popleft()):
                failure = Failure(Finding(Kind.MISMATCH, "wrong"), job.dtype)
                yield job, DtypeResult(job.dtype, failures=[failure])

    for fails_fast, dtypes in ((True, ["float32"]), (False, ["float32", "float16"])):
        check = CheckRun([op], CheckSettings(), fails_fast=fails_fast)
        check.run(run_jobs=failing)
        assert [failure.dtype for failure in check.results[0].failures] == dtypes


def test_a_save_abandons_a_round_and_loses_none_of_its_ops(tmp_path):
    files = {"a.py": TABLE + OP.format(name="a", kernel="kernel"), ".factor": "2", ".hold": ""}
    write(tmp_path, files | {"b.py": OP.format(name="b", kernel="lambda x: x * 2")})
    with watching(tmp_path, ".", "--examples=2", "-j1", "--allow-unchecked") as watch:
        watch.until("holding")
        (tmp_path / ".hold").unlink()
        save(tmp_path / "b.py", OP.format(name="b", kernel="lambda x: x + x"))
        assert "2 passed (a, b)" in watch.until()

        (tmp_path / ".hold").touch()
        save(tmp_path / ".factor", "3")
        assert "changed: .factor\n" in watch.until("holding")
        code, rest = watch.interrupt()
        assert code == 3
        assert "before the last save was checked: 1 unchecked (a), 1 passed (b)" in rest


@pytest.mark.long
@pytest.mark.skipif(not (shutil.which("ninja") and shutil.which("c++")), reason="needs a compiler")
def test_an_edit_to_a_header_builds_the_extension_again(tmp_path):
    loader = """
import ctypes, os
from torch.utils import cpp_extension
os.makedirs("built", exist_ok=True)
cpp_extension.load("watched", ["../native/k.cpp"], build_directory="built", is_python_module=False)
factor = ctypes.CDLL(os.path.abspath("built/watched.so")).factor()
"""
    source = '#include "../headers/k.h"\nextern "C" int factor() { return FACTOR; }\n'
    write(tmp_path, {"native/k.cpp": source, "headers/k.h": "#define FACTOR 2\n"})
    write(tmp_path, {"project/k.py": loader + OP.format(name="k", kernel="lambda x: x * factor")})
    with watching(tmp_path / "project", "k.py", "--examples=2") as watch:
        text = watch.until()
        assert "1 passed (k)" in text and "changed:" not in text
        (tmp_path / "headers/k.h").write_text("#define FACTOR 3\n")
        text = watch.until()
        assert "1 failed (k)" in text and text.count("changed:") == 1


@pytest.mark.long
def test_an_op_is_unchecked_while_a_file_changes_in_every_round(tmp_path):
    kernel = "lambda x: (__import__('torch').save(1, 'seen.pt'), x * 2)[1]"
    write(tmp_path, {"k.py": OP.format(name="k", kernel=kernel)})
    with watching(tmp_path, "k.py", "--examples=2") as watch:
        text = watch.until()
        assert "seen.pt keeps changing" in text and "1 unchecked (k)" in text
        assert watch.interrupt()[0] == 3


@pytest.mark.long
def test_a_copy_of_the_screen_is_no_save_even_when_ctrl_c_closes_it(tmp_path):
    write(tmp_path, {"k.py": OP.format(name="k", kernel="lambda x: x * 2")})
    script = 'trap : INT; "$@" | cat | tee screen.txt; exit ${PIPESTATUS[0]}'
    with watching(tmp_path, "k.py", "--examples=2", under=["bash", "-c", script, "-"]) as watch:
        assert "changed:" not in watch.until()
        assert watch.interrupt()[0] == 0


@pytest.mark.gpu
def test_on_a_card_each_round_has_a_fresh_context(tmp_path):
    write(tmp_path, {"double.py": DOUBLE, "helper.py": HELPER.format(3)})
    with watching(tmp_path, "double.py", "--examples=2", "--device=cuda") as watch:
        assert "1 failed (double)" in watch.until()
        save(tmp_path / "helper.py", HELPER.format(2))
        text = watch.until()
        assert "FIXED double" in text and "on the GPU" in text and "1 passed (double)" in text
        assert watch.interrupt()[0] == 0


@pytest.mark.parametrize("flag", ["--changed=HEAD", "--shard=1/2", "--ray=local"])
def test_flags_that_do_not_suit_a_watch_are_refused(flag, in_tmp):
    from typer.testing import CliRunner

    from kernelgauge.cli import app

    error = CliRunner().invoke(app, ["check", "--watch", flag]).exception
    assert f"--watch cannot be used with {flag.partition('=')[0]}: " in str(error)


@pytest.mark.long
def test_wrong_usage_in_the_first_round_ends_it(tmp_path):
    assert kernelgauge(tmp_path, "check", "--watch", "missing.py") == (
        2,
        "error: no such file or folder: missing.py\n",
    )
