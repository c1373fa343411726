"""What the workers have logged: the files that each op used, and those that they wrote."""

import contextlib
import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Final

from kernelgauge.model.native_sources import NATIVE_SOURCES
from kernelgauge.tools.watch import processes
from kernelgauge.tools.watch.recording import LoggedUse
from kernelgauge.tools.watch.stamps import (
    ABSENT,
    is_installed,
    listing_of,
    stamp_of,
)

_INCLUDE: Final = re.compile(r'#\s*include\s*"([^"\n]+)"')
_Seen = tuple[LoggedUse, str, str]  # a use, its path, and the stamp that it met


def _stamp_now(use: LoggedUse, path: str) -> str:
    return listing_of(path) if use is LoggedUse.LIST else stamp_of(path)


def real_path(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _project_of(source: Path) -> Path:
    """The top of its package, or else its folder."""
    folder = source.parent
    while folder != folder.parent and os.access(folder.parent / "__init__.py", os.F_OK):
        folder = folder.parent
    return folder


class FileUses:
    def __init__(self, log: Path) -> None:
        log.touch()
        self.log, self._read_up_to = log, 0
        self.starts_processes: set[str] = set()  # labels
        self.source_folders: set[Path] = set()
        self._seen: dict[str, set[_Seen]] = defaultdict(set)  # by label
        self.written: set[Path] = set()  # in this round
        self._sources: set[Path] = set()  # those whose folders were added in this round
        self._locks: set[str] = set()

    def read_log(self) -> None:
        with self.log.open("rb") as stream:
            stream.seek(self._read_up_to)
            lines = [line for line in stream if line.endswith(b"\n")]
        self._read_up_to += sum(map(len, lines))
        for label, use, path, stamp in map(json.loads, lines):
            self.add(label, LoggedUse(use), path, stamp)

    def add(self, label: str, use: LoggedUse, path: str, stamp: str = "") -> None:
        match use:
            case LoggedUse.READ | LoggedUse.LIST:
                self._seen[label].add((use, path, stamp))
                if not is_installed(path) and stamp != ABSENT:
                    self._add_source(Path(path))
            case LoggedUse.INCLUDE:
                if not is_installed(path):
                    self.source_folders.add(real_path(path))
            case LoggedUse.WRITE:
                self.written.add(real_path(path))
            case LoggedUse.START:
                self.starts_processes.add(label)
            case LoggedUse.LOCK:
                self._locks.add(path)
            case LoggedUse.UNLOCK:
                self._locks.discard(path)

    def _add_source(self, file: Path) -> None:
        if file.suffix not in (".py", *NATIVE_SOURCES):
            return
        source = real_path(file)
        if source in self._sources or self.is_written(source):
            return
        self._sources.add(source)
        self.source_folders.add(_project_of(source))
        if file.suffix in NATIVE_SOURCES:
            with contextlib.suppress(OSError):
                for name in _INCLUDE.findall(source.read_text(errors="replace")):
                    if (header := source.parent / name).is_file():
                        self._add_source(header)

    def is_written(self, path: Path) -> bool:
        """Whether a worker of this round wrote it, or made a folder that it lies in."""
        return not self.written.isdisjoint((path, *path.parents))

    def outdated(self) -> dict[Path, set[str]]:
        """The files that are no longer as an op met them, each with the labels of those ops.

        Each change is told once.
        """
        now: dict[tuple[LoggedUse, str], str] = {}
        found: dict[Path, set[str]] = defaultdict(set)
        for label, entries in self._seen.items():
            for use, path, stamp in list(entries):
                if (use, path) not in now:
                    now[use, path] = _stamp_now(use, path)
                if now[use, path] != stamp:
                    found[real_path(path)].add(label)
                    entries.remove((use, path, stamp))
                    entries.add((use, path, now[use, path]))
        return found

    def forget(self, label: str) -> None:
        self._seen.pop(label, None)
        self.starts_processes.discard(label)

    def clean_up(self) -> None:
        """Call this once the workers have ended. Torch would wait for ever at a dead one's lock."""
        self.read_log()
        if self.starts_processes:
            processes.kill_strays(self.log)
        while self._locks:
            with contextlib.suppress(OSError):
                Path(self._locks.pop()).unlink()

    def end_round(self) -> None:
        self.written.clear()
        self._sources.clear()
        self.log.write_bytes(b"")
        self._read_up_to = 0
