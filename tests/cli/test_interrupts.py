"""Ctrl-C exits 130 with no traceback, wherever it arrives."""

import os
import signal
import subprocess
import sys

import pytest
from projects import write

# Each process of the run imports this. The one that reaches the moment presses Ctrl-C.
SITE = """
import os, signal, sys, time

GROUP = os.getpgid(0) if "KEY_GROUP" not in os.environ else int(os.environ["KEY_GROUP"])
os.environ["KEY_GROUP"] = str(GROUP)

def press():
    os.killpg(GROUP, signal.SIGINT)
    time.sleep(0.5)

def at_import(module):
    class Finder:
        def find_spec(self, name, path, target=None):
            if name == module:
                sys.meta_path.remove(self)
                press()
    sys.meta_path.insert(0, Finder())

def before_leaving_the_group():
    real = os.setpgid
    os.setpgid = lambda *args: (press(), real(*args))

{}
"""
OPS = """
import time
from sitecustomize import press
import kernelgauge as kg

class Finalizer:
    def __del__(self):
        press()

def disguised():
    try:
        press()
    except KeyboardInterrupt:
        raise ImportError("a native module failed to load")

{}
kg.op(name="t", kernel=lambda x: {}, reference=lambda x: x, dtypes=["float32"])(
    lambda make: {{"x": make.tensor(4)}}
)
"""
IN_SERVER = "'forkserver' in ' '.join(sys.orig_argv)"
MOMENTS = {
    "the command's first import": ("check", "at_import('kernelgauge.exit_codes')", "", "x"),
    "the command's later imports": ("check", "at_import('typer')", "", "x"),
    "the fork server's start": ("check", f"if {IN_SERVER}: press()", "", "x"),
    "the fork server's imports": ("check", "at_import('torch.nn')", "", "x"),
    "a worker's start": ("check", "before_leaving_the_group()", "", "x"),
    "a kernel": ("check", "", "", "(press(), time.sleep(600))"),
    "generated code, such as a dataclass makes": ("list", "", "exec('press()')", "x"),
    "a finalizer": ("list", "", "Finalizer(); time.sleep(600)", "x"),
    "an import that raises something else": ("list", "", "disguised()", "x"),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_ctrl_c_during(tmp_path, moment):
    command, hook, at_import, kernel = MOMENTS[moment]
    files = {"site/sitecustomize.py": SITE.format(hook), "ops.py": OPS.format(at_import, kernel)}
    write(tmp_path, files)
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-m", "kernelgauge", command, "ops.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=120,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert "Traceback" not in done.stderr
    assert "KeyboardInterrupt" not in done.stderr
    assert done.returncode == 130
