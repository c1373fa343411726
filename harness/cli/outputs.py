"""Refuse, before the work, an output that would replace a source or a data file."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from kernelgauge.cli.common import require_writable
from kernelgauge.model.errors import UsageError
from kernelgauge.reports.store.files import is_stream
from kernelgauge.repro.inside.request import TILES_MARK

_SAMPLE_BYTES: Final = 1 << 16


@dataclass(frozen=True)
class Output:
    name: str  # as a message calls it
    pattern: bytes  # every earlier output of this kind matches it
    is_python: bool = False
    suffixes: tuple[str, ...] = ()  # a file with one of these may be replaced, unless it holds data


RESULTS: Final = Output(
    "kernelgauge's results",
    rb'\A\s*\{.*"format":\s*"kernelgauge-(check|mutate|run)"',
    suffixes=(".json",),
)
TRACE: Final = Output(
    "the results of a trace", rb'\A\s*\{.*"format":\s*"kernelgauge-trace"', suffixes=(".json",)
)
JUNIT: Final = Output(
    "a JUnit report", rb"\A\s*(<\?xml[^>]*>\s*)?<testsuites?\b", suffixes=(".xml",)
)
CSV: Final = Output("an exported history", rb"\A(\xef\xbb\xbf)?time,run,commit,")
PICTURE: Final = Output(
    "an error map", rb"\A(\x89PNG|%PDF|<\?xml).*Matplotlib", suffixes=(".png", ".pdf")
)
SCRIPT: Final = Output(
    "an exported script", rb'\A"""Reproduces a failure that kernelgauge found\.', is_python=True
)
TILES: Final = Output("saved tiles", rb"\APK.*" + TILES_MARK + rb"\Z")
_REPORT: Final = {
    "index.html": Output("kernelgauge's report", rb"\A\s*<!doctype html>.*<title>kernelgauge: "),
    "report.md": Output("kernelgauge's report", rb"\A\s*### \S+ kernelgauge: "),
    "report.json": Output("kernelgauge's report", rb'\A\s*\{.*"format":\s*"kernelgauge-report"'),
}


def _start_and_end(file: Path) -> bytes:
    with file.open("rb") as stream:
        start = stream.read(_SAMPLE_BYTES)
        stream.seek(max(len(start), file.stat().st_size - _SAMPLE_BYTES))
        return start + stream.read()


def _holds_data(file: Path) -> bool:
    """Whether it is a table or a setting in JSON, as opposed to a stub or a damaged output."""
    try:
        data = json.loads(file.read_bytes())
    except (ValueError, RecursionError):
        return False
    return isinstance(data, dict | list) and bool(data)


def _require_replaceable(file: Path, output: Output) -> None:
    real = Path(os.path.realpath(file))
    if is_stream(file) or not real.exists():
        return
    content = _start_and_end(real)
    is_python = ".py" in (file.suffix, real.suffix)
    if not content and not is_python:  # as `mktemp` makes one; an empty `__init__.py` is source
        return
    if re.search(output.pattern, content, re.DOTALL) and (output.is_python or not is_python):
        return
    if real.suffix in output.suffixes and not is_python and not _holds_data(real):
        return
    link = f" (a link to {real})" if file.is_symlink() else ""
    what = "Python source" if is_python else "a file"
    raise UsageError(
        f"cannot write {file}{link}: it would overwrite {what} that is not {output.name}. "
        "Name another file, or delete that one first"
    )


def require_outputs(*outputs: tuple[Path | None, Output]) -> None:
    """Each file must be new, empty, a stream, or an earlier output of its kind."""
    taken: set[str] = set()
    for file, output in outputs:
        if file is None:
            continue
        require_writable(file)
        _require_replaceable(file, output)
        if os.path.realpath(file) in taken and not is_stream(file):
            raise UsageError(f"cannot write {file}: it is named for two outputs")
        taken.add(os.path.realpath(file))


def of_report(folder: Path | None) -> list[tuple[Path, Output]]:
    return [(folder / name, output) for name, output in _REPORT.items()] if folder else []
