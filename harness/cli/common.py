"""What the commands share. Nothing slow is imported here: `--help` must stay quick."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from rich.console import Console

from kernelgauge.model.errors import UsageError
from kernelgauge.reports.store.files import is_stream

T = TypeVar("T")

# Markup is off, so that users' text stays text. Style with `style=` or `rich.text.Text`.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_LOG_EVERY_S = 10.0  # between progress lines where there is no terminal to redraw


def typed_path(path: Path) -> str:
    """A path as a user would type it: relative, if it is below the working directory."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def require_writable(*files: Path | None) -> None:
    """Call this before the work starts, so that a mistyped path does not lose the results."""
    for file in filter(None, files):
        if file.is_dir():
            raise UsageError(f"cannot write {file}: it is a folder, so name a file in it")
        if is_stream(file):
            continue
        folder = next(parent for parent in Path(os.path.realpath(file)).parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise UsageError(f"cannot write {file}: {folder} is not a writable folder")


def take_shard(items: Sequence[T], shard: str | None) -> list[T]:
    if shard is None:
        return list(items)
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"--shard must be I/N with I from 1 to N, such as 2/4, not {shard}")
    return list(items[int(match[1]) - 1 :: int(match[2])])


class Bar:
    """A progress bar on a terminal, and a line now and then in a log."""

    def __init__(self, title: str, total: float) -> None:
        from rich import progress

        self._title, self._total, self._logged = title, total, time.monotonic()
        self.display = progress.Progress(
            progress.TextColumn(title, markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=errors,
            transient=True,
            disable=not errors.is_terminal,
            redirect_stdout=console.is_terminal,
        )
        self._task = self.display.add_task("", total=total)

    def update(self, done: float, doing: str = "") -> None:
        self.display.update(self._task, completed=done, description=doing)
        if not errors.is_terminal and time.monotonic() - self._logged > _LOG_EVERY_S:
            self._logged = time.monotonic()
            errors.print(f"{self._title} {done / (self._total or 1):4.0%}  {doing}")


@contextlib.contextmanager
def progress_bar(title: str, total: float) -> Iterator[Bar]:
    bar = Bar(title, total)
    with bar.display if errors.is_terminal else contextlib.nullcontext():
        yield bar
