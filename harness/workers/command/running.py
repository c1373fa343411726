"""Start the user's command, so that each of its Python processes runs our code first."""

import contextlib
import os
import pickle
import shlex
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Final

from kernelgauge.model.errors import UsageError
from kernelgauge.workers.command import HOOKED

_POLL_S: Final = 0.2
_GRACE_S: Final = 10.0  # for a command to end by itself, once it has been told to

# It steps aside for the `sitecustomize` that it hides. Other Pythons may lack kernelgauge.
_SITECUSTOMIZE: Final = """\
import importlib.util, pathlib, pickle, sys
sys.path.remove({folder!r})
ours = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize"):
    import sitecustomize
sys.modules.setdefault("sitecustomize", ours)
if importlib.util.find_spec("kernelgauge"):
    start, arguments = pickle.loads({pickled!r})
    start(pathlib.Path({folder!r}), *arguments)
"""


def run_hooked(
    command: Sequence[str],
    folder: Path,
    start: Callable[..., None],
    arguments: Sequence[Any],
    is_over: Callable[[], bool] = lambda: False,
) -> int:
    """Return the command's exit code. Its input and output are left alone.

    Each of its Python processes first calls `start(folder, *arguments)`. A command that goes on for
    long after `is_over()` is ended.
    """
    text = _SITECUSTOMIZE.format(folder=str(folder), pickled=pickle.dumps((start, arguments)))
    (folder / "sitecustomize.py").write_text(text, encoding="utf-8")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    try:
        process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path, HOOKED: "1"})
    except OSError as error:
        raise UsageError(f"cannot run {shlex.quote(command[0])}: {error.strerror}") from None
    try:
        while process.poll() is None and not is_over():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_S)
    finally:
        _end(process)
    return process.returncode


def _end(process: subprocess.Popen[bytes]) -> None:
    """Ctrl-C has reached the command too, and it may want to save its work."""
    try:
        for insist in (process.terminate, process.kill):
            try:
                process.wait(_GRACE_S)
            except subprocess.TimeoutExpired:
                insist()
    finally:
        process.kill()
        process.wait()


def failure_sentence(command: Sequence[str], code: int) -> str:
    if code < 0:
        return f"the command was killed ({signal.strsignal(-code)}): {shlex.join(command)}"
    return f"the command failed with exit code {code}: {shlex.join(command)}"
