"""A reader/writer lock for each physical card, among all the processes and users of a machine.

A trial holds its card `shared`. Work that needs the card's memory or its full speed holds it
`exclusive`. Holds nest in any order, and the strongest that is open applies. A process that has to
wait first lets go of what it holds, so two that both ask for more cannot block each other.

The lock is two files under `flock`, which the system releases however a process ends. Everyone
passes through the queue file on the way to the holders' file, and keeps it for as long as they
wait. So no new reader overtakes a writer that is waiting for the earlier ones to finish.
"""

import contextlib
import fcntl
import math
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import torch

from kernelgauge.model import pauses
from kernelgauge.model.errors import UsageError

_FOLDER_VARIABLE: Final = "KERNELGAUGE_LOCK_DIR"
# TMPDIR often differs between the users and the jobs that share a card.
_COMMON_FOLDER: Final = "/tmp"
_MOST_CACHED_BYTES: Final = 256 << 20  # that a process keeps between two holds
_SILENT_WAIT_S: Final = 120.0


def _open(name: str) -> int:
    """Open a lock file, which any user may have made. `flock` needs no right to write."""
    default = _COMMON_FOLDER if os.access(_COMMON_FOLDER, os.W_OK) else tempfile.gettempdir()
    path = Path(os.environ.get(_FOLDER_VARIABLE) or default, name)
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        # Linux refuses O_CREAT on another user's file in /tmp, so an existing file is opened apart.
        with contextlib.suppress(FileNotFoundError):
            return os.open(path, flags)
        descriptor, draft = tempfile.mkstemp(prefix=f"{name}.", dir=path.parent)
        try:
            os.fchmod(descriptor, 0o444)  # The file is readable by all before it has its name.
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
        finally:
            os.close(descriptor)
            Path(draft).unlink()
        return os.open(path, flags)
    except OSError as error:
        raise UsageError(
            f"cannot open the lock file {path} ({error.strerror}): set {_FOLDER_VARIABLE} to a "
            "folder that all who share this device can write to"
        ) from error


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class _DeviceLock:
    """This process's part in the lock of one device."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device = name, device
        self._holds: list[int] = []  # the `flock` mode of each one that is open
        self._mode: int | None = None
        self._files: tuple[int, int] | None = None  # the queue's and the holders'

    @contextlib.contextmanager
    def hold(self, mode: int) -> Iterator[None]:
        self._holds.append(mode)
        try:
            self._settle()
            yield
        finally:
            self._holds.remove(mode)
            self._settle()

    def _settle(self) -> None:
        wanted = None
        if self._holds:
            wanted = fcntl.LOCK_EX if fcntl.LOCK_EX in self._holds else fcntl.LOCK_SH
        if wanted == self._mode:
            return
        self._release()
        if wanted is not None:
            self._acquire(wanted)

    def _acquire(self, mode: int) -> None:
        self._files = queue, holders = _open(f"{self._name}.queue"), _open(f"{self._name}.lock")
        try:
            if not (_try_lock(queue, fcntl.LOCK_EX) and _try_lock(holders, mode)):
                self._free_cache()
                with self._waiting():
                    fcntl.flock(queue, fcntl.LOCK_EX)
                    fcntl.flock(holders, mode)
            fcntl.flock(queue, fcntl.LOCK_UN)
        except BaseException:
            self.close_files()
            raise
        self._mode = mode

    def _release(self) -> None:
        if self._files is None:
            return
        is_awaited = not _try_lock(self._files[0], fcntl.LOCK_EX)
        fcntl.flock(self._files[0], fcntl.LOCK_UN)
        try:
            self._free_cache(above=0 if is_awaited else _MOST_CACHED_BYTES)
        finally:
            self.close_files()

    def close_files(self) -> None:
        for descriptor in self._files or ():
            os.close(descriptor)
        self._files = self._mode = None

    def _free_cache(self, above: int = 0) -> None:
        if self._device.type == "cuda" and torch.cuda.memory_reserved(self._device) > above:
            with contextlib.suppress(RuntimeError):  # A lost context is for the caller to report.
                torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """The pool's timeout does not run, since each holder has a timeout of its own."""
        message = f"kernelgauge: waiting for another process, which holds {self._name}.lock"
        notice = threading.Timer(_SILENT_WAIT_S, print, [message], {"file": sys.stderr})
        notice.daemon = True
        notice.start()
        try:
            with pauses.own_work(math.inf):
                yield
        finally:
            notice.cancel()


_locks: dict[str, _DeviceLock] = {}


def _forget_in_a_fork() -> None:
    """A fork's copies of the files would keep a lock after its holder has let go or died."""
    for lock in _locks.values():
        lock.close_files()
    _locks.clear()


os.register_at_fork(after_in_child=_forget_in_a_fork)


def _lock_of(device: torch.device) -> _DeviceLock:
    if device.type == "cuda":
        name = f"kernelgauge-card-{torch.cuda.get_device_properties(device).uuid}"
    else:
        name = f"kernelgauge-host-{os.getuid()}"
    return _locks.setdefault(name, _DeviceLock(name, device))


def shared(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Use a card beside other processes. Small work on a CPU takes no lock."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    return _lock_of(device).hold(fcntl.LOCK_SH)


def exclusive(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Have a card alone. On a CPU, be this user's only process that takes much memory."""
    return _lock_of(device).hold(fcntl.LOCK_EX)
