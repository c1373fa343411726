"""Run the user's command, with the recorder in each of its Python processes."""

from collections.abc import Sequence
from typing import Any

from kernelgauge.model.errors import UsageError
from kernelgauge.tools.capture.sources import logged_in
from kernelgauge.tools.capture.startup import start
from kernelgauge.workers.command.functions import Named
from kernelgauge.workers.command.records import kept_in
from kernelgauge.workers.command.running import failure_sentence, run_hooked
from kernelgauge.workers.scratch import scratch_folder


def record(
    command: Sequence[str], aliases: Sequence[Named], gpu: str | None, may_fail: bool
) -> tuple[list[Any], set[str]]:
    """Return the records, and the files that ran. A record that is a string describes a problem."""
    with scratch_folder() as scratch:
        code = run_hooked(command, scratch, start, (aliases, gpu))
        kept, sources = list(kept_in(scratch)), logged_in(scratch)
    if code and not may_fail:
        hint = ""
        if any(not isinstance(record, str) for record in kept):
            hint = ". Pass --keep-going to use the calls that were recorded anyway"
        raise UsageError(failure_sentence(command, code) + hint)
    return kept, sources
