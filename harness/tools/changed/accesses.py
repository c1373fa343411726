"""Record the files and folders that the project's code opens, lists or tests for."""

import functools
import hashlib
import os
import sys
import threading
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from types import FrameType
from typing import Any, Final

from kernelgauge.bridge.torch import fake_cuda
from kernelgauge.model.places import is_harness
from kernelgauge.tools.changed.ownership import Ownership

CACHES: Final = frozenset({"__pycache__", ".kernelgauge", ".hypothesis", ".pytest_cache", ".git"})
# What these read on the project's behalf is its code, which is compared as code, or their caches.
_TOOLS: Final = (
    *("triton.", "torch._dynamo.", "torch._inductor."),
    *("importlib.metadata.", "inspect.", "linecache."),
)
# These parts of the harness pass on a call of the project's, such as one of `torch.load`.
_RELAYS: Final = (f"{__name__}.", f"{fake_cuda.__name__}.")
_STARTS_A_PROCESS: Final = frozenset(
    {"subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.spawn", "os.fork"}
)


class FileUse(StrEnum):
    READ = "read"
    LIST = "list"
    TEST = "test"
    START = "start"  # of another process, which is only counted


@dataclass(frozen=True)
class FileAccess:
    path: Path  # from the root of the repository
    use: FileUse
    found: str  # a digest of the content, the names in the folder, or what sort of entry it is


class AccessRecorder:
    """It records from when it is made until the process ends, so make it in a worker."""

    def __init__(self, owner: Ownership) -> None:
        self._owner = owner
        self._roots = (owner.checkout.folder, owner.checkout.repository.root)
        self._seen: dict[tuple[Path, FileUse], FileAccess] = {}
        self._state = threading.local()
        self.processes = 0  # that the project has started, whose accesses are not seen
        sys.addaudithook(self._on_event)
        for name in ("stat", "lstat", "access"):  # Python raises no audit event for these
            self._watch(name)

    @property
    def accesses(self) -> frozenset[FileAccess]:
        return frozenset(self._seen.values())

    def _watch(self, name: str) -> None:
        real = getattr(os, name)

        @functools.wraps(real)
        def watched(path: Any, *args: Any, **kwargs: Any) -> Any:
            self._note(path, FileUse.TEST)
            return real(path, *args, **kwargs)

        setattr(os, name, watched)
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if real in able:
                able.add(watched)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & os.O_ACCMODE != os.O_WRONLY:
                self._note(arguments[0], FileUse.READ)
        elif event == "sqlite3.connect":
            self._note(arguments[0], FileUse.READ)
        elif event in ("os.listdir", "os.scandir"):
            self._note(arguments[0] or os.curdir, FileUse.LIST)
        elif event in _STARTS_A_PROCESS:
            self._note(None, FileUse.START)

    def _note(self, name: Any, use: FileUse) -> None:
        if getattr(self._state, "busy", False):
            return
        self._state.busy = True  # the lines below open files and start git
        try:
            if not self._for_the_project(sys._getframe(2)):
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

    def _for_the_project(self, frame: FrameType | None) -> bool:
        """Whether the nearest caller that is no mere library is the project."""
        while frame is not None:
            module = str(frame.f_globals.get("__name__"))
            if self._owner.owns_frame(frame):
                return True
            is_import = frame.f_code.co_filename == "<frozen importlib._bootstrap>"
            in_harness = is_harness(module) and not f"{module}.".startswith(_RELAYS)
            if is_import or in_harness or f"{module}.".startswith(_TOOLS):
                return False
            frame = frame.f_back
        return True  # a thread that runs only a library's code, such as a pool's with `read_text`


def _found_at(path: Path, use: FileUse) -> str:
    if path.is_dir():
        if use is not FileUse.LIST:
            return "folder"
        return "/".join(sorted({entry.name for entry in path.iterdir()} - CACHES))
    if not path.is_file():
        return "nothing"
    if use is not FileUse.READ:
        return "file"
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
