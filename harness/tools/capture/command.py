"""Run the user's command, with the recorder in each of its Python processes."""

import os
import shlex
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, Final

from kernelgauge.model.errors import UsageError
from kernelgauge.tools.capture import CAPTURING
from kernelgauge.tools.capture.functions import Named
from kernelgauge.tools.capture.seen import kept_in
from kernelgauge.tools.capture.sources import logged_in
from kernelgauge.workers.scratch import scratch_folder

# It steps aside for the `sitecustomize` that it hides. Other Pythons may lack kernelgauge.
_SITECUSTOMIZE: Final = """\
import importlib.util, sys
sys.path.remove({folder!r})
ours = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize"):
    import sitecustomize
sys.modules.setdefault("sitecustomize", ours)
if importlib.util.find_spec("kernelgauge"):
    from kernelgauge.tools.capture.startup import start
    start({folder!r}, {aliases!r}, {gpu!r})
"""


def record(
    command: Sequence[str], aliases: Sequence[Named], gpu: str | None, may_fail: bool
) -> tuple[list[Any], set[str]]:
    """Return the records, and the files that ran. The command's output is left alone."""
    with scratch_folder() as scratch:
        folder = str(scratch)
        text = _SITECUSTOMIZE.format(folder=folder, aliases=list(map(astuple, aliases)), gpu=gpu)
        (scratch / "sitecustomize.py").write_text(text)
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        try:
            code = subprocess.run(
                command, env=os.environ | {"PYTHONPATH": path, CAPTURING: "1"}
            ).returncode
        except OSError as error:
            raise UsageError(f"cannot run {shlex.quote(command[0])}: {error.strerror}") from None
        kept, sources = list(kept_in(scratch)), logged_in(scratch)
    if code and not may_fail:
        ending = (
            f"was killed ({signal.strsignal(-code)})"
            if code < 0
            else f"failed with exit code {code}"
        )
        hint = ""
        if any(not isinstance(record, str) for record in kept):
            hint = ". Pass --keep-going to use the calls that were recorded anyway"
        raise UsageError(f"the command {ending}: {shlex.join(command)}{hint}")
    return kept, sources
