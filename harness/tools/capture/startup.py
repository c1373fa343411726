"""What each Python process of the command runs before its own code."""

import atexit
import contextlib
from collections.abc import Sequence
from pathlib import Path

from kernelgauge.model.options import WAIVABLE
from kernelgauge.tools.capture.recorder import LaunchLog, Recorder
from kernelgauge.tools.capture.sources import SourceLog
from kernelgauge.workers.command.functions import Named
from kernelgauge.workers.command.hooks import after_import, stand_in_for

_never_closed = contextlib.ExitStack()


def start(folder: Path, aliases: Sequence[Named], gpu: str | None) -> None:
    """Emulate `gpu`, if given. Record the calls of the `aliases`, or with none, all launches."""
    if gpu:
        from kernelgauge import bridge

        waived = {str(kind): "only its calls are wanted" for kind in WAIVABLE}
        _never_closed.enter_context(bridge.emulate(gpu, waive=waived))
    sources = SourceLog(folder)
    atexit.register(sources.update)
    log = LaunchLog(None if aliases else folder)
    after_import(
        {"triton.runtime.jit": log.watch_triton, "kernelgauge.bridge.cuda.launch": log.watch_cuda}
    )
    stand_in_for(aliases, lambda _, function: Recorder(function, folder, sources))
