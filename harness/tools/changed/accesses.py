"""Record the files and folders that the project's code opens, lists or tests for."""

import functools
import hashlib
import os
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from kernelgauge.model.native_sources import BUILD_EVENT
from kernelgauge.tools.changed.ownership import Ownership
from kernelgauge.workers.file_uses import CACHES, STARTS_A_PROCESS, is_for_the_project, on_each_test


class FileUse(StrEnum):
    READ = "read"
    LIST = "list"
    TEST = "test"
    COMPILE = "compile"  # into a CUDA extension
    START = "start"  # of another process, which is only counted


@dataclass(frozen=True)
class FileAccess:
    path: Path  # from the root of the repository
    use: FileUse
    found: str  # a digest of the content, the names in the folder, or what sort of entry it is


def compiled_files(accesses: Iterable[FileAccess]) -> set[Path]:
    return {access.path for access in accesses if access.use is FileUse.COMPILE}


class AccessRecorder:
    """It records from when it is made until the process ends, so make it in a worker."""

    def __init__(self, owner: Ownership) -> None:
        self._owner = owner
        self._roots = (owner.checkout.folder, owner.checkout.repository.root)
        self._seen: dict[tuple[Path, FileUse], FileAccess] = {}
        self._state = threading.local()
        self.processes = 0  # that the project has started, whose accesses are not seen
        self.builds: set[str] = set()  # the settings of each source file of an extension
        sys.addaudithook(self._on_event)
        on_each_test(functools.partial(self._note, use=FileUse.TEST))

    @property
    def accesses(self) -> frozenset[FileAccess]:
        return frozenset(self._seen.values())

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & os.O_ACCMODE != os.O_WRONLY:
                self._note(arguments[0], FileUse.READ)
        elif event == "sqlite3.connect":
            self._note(arguments[0], FileUse.READ)
        elif event in ("os.listdir", "os.scandir"):
            self._note(arguments[0] or os.curdir, FileUse.LIST)
        elif event in STARTS_A_PROCESS:
            self._note(None, FileUse.START)
        elif event == BUILD_EVENT:
            self._note_build(*arguments)

    def _note_build(self, settings: str, files: list[str]) -> None:
        self.builds.add(settings)
        self._state.busy = True
        try:
            for file in files:
                self._keep(Path(file), FileUse.COMPILE)
        finally:
            self._state.busy = False

    def _note(self, name: Any, use: FileUse) -> None:
        if getattr(self._state, "busy", False):
            return
        self._state.busy = True  # the lines below open files and start git
        try:
            if not is_for_the_project(sys._getframe(2), self._owner.owns_frame):
                return
            if use is FileUse.START:
                self.processes += 1
            elif isinstance(name, str | bytes | os.PathLike):  # and not a descriptor
                self._keep(Path(os.fsdecode(name)).absolute(), use)
        except (OSError, ValueError):  # the call itself is about to meet the same error
            pass
        finally:
            self._state.busy = False

    def _keep(self, given: Path, use: FileUse) -> None:
        for place in (Path(os.path.normpath(given)), Path(os.path.realpath(given))):
            root = next((root for root in self._roots if place.is_relative_to(root)), None)
            if root is None:
                continue
            path = place.relative_to(root)
            is_ignored = "site-packages" in path.parts or not CACHES.isdisjoint(path.parts)
            if not is_ignored and (path, use) not in self._seen:
                self._seen[path, use] = FileAccess(path, use, _found_at(place, use))


def _found_at(path: Path, use: FileUse) -> str:
    if path.is_dir():
        if use is not FileUse.LIST:
            return "folder"
        return "/".join(sorted({entry.name for entry in path.iterdir()} - CACHES))
    if not path.is_file():
        return "nothing"
    if use not in (FileUse.READ, FileUse.COMPILE):
        return "file"
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
