"""In a worker: log the files that its job uses, each with its stamp from before the use.

The log is a file, so it holds what the worker's forks use too, and outlives a crash.
"""

import contextlib
import json
import os
import re
import sys
import tempfile
import threading
import zlib
from collections.abc import Callable
from enum import StrEnum
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType
from typing import Any, Final

from kernelgauge.model.places import Owner, owner_of
from kernelgauge.tools.watch.stamps import ABSENT, is_installed, is_source, listing_of, stamp_of
from kernelgauge.workers import pool
from kernelgauge.workers.file_uses import STARTS_A_PROCESS, is_for_the_project, on_each_test

LOG_VARIABLE: Final = "KERNELGAUGE_WATCH_LOG"  # It also marks the processes that a job starts.
CATALOG: Final = ""  # stands for an op's label where a job finds the ops

_EVENTS: Final = STARTS_A_PROCESS | {
    *("open", "import", "sqlite3.connect", "ctypes.dlopen", "os.listdir", "os.scandir"),
    *("os.rename", "os.remove", "os.mkdir"),
}
# These parts of the harness read users' Python files by themselves, with no import.
_LOADERS: Final = ("kernelgauge.workers.modules", "kernelgauge.tools.kernelbench")
_INCLUDE_FLAG: Final = re.compile(r"(?<!\S)-I\s*(\S+)")
_OUTPUT_FLAG: Final = re.compile(r"(?<!\S)-o\s+(\S+)")
_NINJA_OUTPUT: Final = re.compile(r"^build (\S+):", re.MULTILINE)


class LoggedUse(StrEnum):
    READ = "read"  # or imported, loaded or tested for
    LIST = "list"
    INCLUDE = "include"  # a folder in which a compiler looks for headers
    WRITE = "write"
    START = "start"  # of another process, whose reads are not seen
    LOCK = "lock"  # of a build by `torch.utils.cpp_extension`
    UNLOCK = "unlock"


def _is_users(frame: FrameType) -> bool:
    return owner_of(frame.f_code.co_filename) is Owner.USER


def _is_users_or_a_loaders(frame: FrameType) -> bool:
    return _is_users(frame) or str(frame.f_globals.get("__name__")).startswith(_LOADERS)


class _UseLogger:
    def __init__(self, log: str, label: str) -> None:
        self._log = os.open(log, os.O_WRONLY | os.O_APPEND)
        self._label = label
        self._logged: set[tuple[LoggedUse, str]] = set()
        self._state = threading.local()
        self._temporary = tempfile.gettempdir()

    def install(self) -> None:
        real_stats = SourceFileLoader.path_stats

        def path_stats(loader: SourceFileLoader, path: str) -> Any:
            """Python trusts cached bytecode if the source's size and second are the same."""
            if owner_of(path) is not Owner.USER:
                return real_stats(loader, path)
            self._on_event("import", (None, path))
            if is_installed(path):
                return real_stats(loader, path)
            return {**real_stats(loader, path), "mtime": zlib.crc32(stamp_of(path).encode())}

        SourceFileLoader.path_stats = path_stats  # type: ignore[method-assign, assignment]
        sys.addaudithook(self._on_event)
        on_each_test(self._on_test)

    def _on_test(self, path: Any) -> None:
        self._handle("os.stat", (path,))

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            self._handle(event, arguments)

    def _handle(self, event: str, arguments: tuple[Any, ...]) -> None:
        if getattr(self._state, "busy", False):
            return
        self._state.busy = True  # Taking a stamp raises events too.
        try:
            self._sort(event, arguments, sys._getframe(1).f_back)
        finally:
            self._state.busy = False

    def _sort(self, event: str, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
        if event in STARTS_A_PROCESS:
            if is_for_the_project(caller, _is_users):
                self._note_process(event, arguments)
            return
        name = arguments[1] if event in ("import", "os.rename") else arguments[0]
        if name is None and event in ("os.listdir", "os.scandir"):
            name = os.curdir
        if not isinstance(name, str | bytes | os.PathLike):  # a descriptor, or no file at all
            return
        path = str(Path(os.fsdecode(name)).absolute())
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT):
            if arguments[2] & os.O_EXCL and path.endswith("/lock") and stamp_of(path) == ABSENT:
                self._write(LoggedUse.LOCK, path)
            self._note(LoggedUse.WRITE, path)
        elif event in ("os.mkdir", "os.rename", "os.remove"):
            if event == "os.remove" and path.endswith("/lock"):
                self._write(LoggedUse.UNLOCK, path)
            is_from_a_descriptor = arguments[-1] != -1  # The name then counts from another folder.
            if not is_from_a_descriptor and (event != "os.mkdir" or stamp_of(path) == ABSENT):
                self._note(LoggedUse.WRITE, path)
        elif event in ("os.listdir", "os.scandir"):
            if path != self._temporary and is_for_the_project(caller, _is_users):
                self._note(LoggedUse.LIST, path)
        elif (LoggedUse.READ, path) not in self._logged and owner_of(path) is Owner.USER:
            owns = _is_users_or_a_loaders if path.endswith(".py") else _is_users
            if event == "import" or is_for_the_project(caller, owns):
                self._note(LoggedUse.READ, path)

    def _note_process(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A build's command line says where its sources and headers are, and what it writes."""
        self._note(LoggedUse.START, os.sep)
        if event not in ("subprocess.Popen", "os.system"):
            return
        words, folder = arguments[1:3] if event == "subprocess.Popen" else (arguments, None)
        folder = Path(os.fsdecode(folder or os.curdir)).absolute()
        command = " ".join(map(os.fsdecode, words))
        if Path(command.partition(" ")[0]).name == "ninja":
            with contextlib.suppress(OSError):
                command += "\n" + (folder / "build.ninja").read_text(errors="replace")
        for name in command.split():
            if is_source(folder / name):
                self._note(LoggedUse.READ, str(folder / name))
        for name in _INCLUDE_FLAG.findall(command):
            self._note(LoggedUse.INCLUDE, str(folder / name))
        for name in (*_OUTPUT_FLAG.findall(command), *_NINJA_OUTPUT.findall(command)):
            self._note(LoggedUse.WRITE, str(folder / name))
            self._note(LoggedUse.WRITE, str(folder / f"{name}.d"))

    def _note(self, use: LoggedUse, path: str) -> None:
        if (use, path) in self._logged or path.startswith(("/proc/", "/sys/", "/dev/")):
            return
        self._logged.add((use, path))
        self._write(use, path, listing_of(path) if use is LoggedUse.LIST else stamp_of(path))

    def _write(self, use: LoggedUse, path: str, stamp: str = "") -> None:
        os.write(self._log, json.dumps([self._label, use, path, stamp]).encode() + b"\n")


def logged(work: Callable[[Any, pool.Emit], Any], log: str, job: Any, emit: pool.Emit) -> Any:
    """Do a job of the pool's, and log its uses under the label of its op."""
    os.environ[LOG_VARIABLE] = log
    _UseLogger(log, job.ref.label if hasattr(job, "ref") else CATALOG).install()
    return work(job, emit)


def describe_server(job: None, emit: pool.Emit) -> tuple[int, dict[str, str]]:
    """The fork server's process id, and the stamps of its modules that a user might edit."""
    stamps = {}
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not Path(file).is_absolute() or is_installed(file):
            continue
        if not file.startswith(sys.base_prefix + "/lib"):
            stamps[file] = stamp_of(file)
    return os.getppid(), stamps
