"""Temporary folders that a later run removes if their own run is killed.

A folder's owner holds a lock on a marker file in it. The system releases that lock however the
owner ends, so a marker that can be locked belongs to no living run.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from multiprocessing.util import get_temp_dir
from pathlib import Path
from typing import Final

_PREFIX: Final = "kernelgauge-"
_PREFIXES: Final = (_PREFIX, "pymp-")  # multiprocessing keeps the fork server's socket in the last
_LONGEST_SOCKET_PARENT: Final = 75  # bytes: a socket's path has 107, and multiprocessing adds 32
_MARKER: Final = ".kernelgauge-scratch"


def claim(folder: Path) -> int:
    """Mark a new folder as this run's, for as long as the returned descriptor stays open."""
    descriptor = os.open(folder / _MARKER, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    # The marker counts only once it holds its folder's name. So no folder is removed before it is
    # locked, nor on a file system without locks, nor a copy that someone has kept.
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, os.fsencode(folder.name))
    return descriptor


def socket_folder() -> Path:
    """Make the folder in which multiprocessing keeps its sockets, where their paths can fit."""
    before = tempfile.gettempdir()
    if len(os.fsencode(before)) > _LONGEST_SOCKET_PARENT:
        tempfile.tempdir = "/tmp"
    try:
        return Path(get_temp_dir())
    finally:
        tempfile.tempdir = before


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A new folder in `parent`, or in the system's. It holds one hidden file, the marker."""
    clear_abandoned(parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).resolve()
    descriptor = claim(folder)
    try:
        yield folder
    finally:
        try:
            _remove(folder)
        finally:
            os.close(descriptor)


def clear_abandoned(parent: Path | None = None) -> None:
    """Remove what killed runs have left in `parent`, or in the system's temporary folder."""
    with contextlib.suppress(OSError):
        for folder in Path(parent or tempfile.gettempdir()).iterdir():
            remove_if_abandoned(folder)


def remove_if_abandoned(folder: Path) -> None:
    if not folder.name.startswith(_PREFIXES):
        return
    with contextlib.suppress(OSError):  # it has no marker, or its owner holds the lock
        if folder.is_symlink() or folder.stat().st_uid != os.getuid():
            return
        descriptor = os.open(folder / _MARKER, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.read(descriptor, 4096) == os.fsencode(folder.name):
                _remove(folder)
        finally:
            os.close(descriptor)


def _remove(folder: Path) -> None:
    """The marker goes last, so that a later run finishes a removal that is cut short."""
    with contextlib.suppress(OSError):
        for entry in folder.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                _unregister_worktree(entry)
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.name != _MARKER:
                entry.unlink()
        if [entry.name for entry in folder.iterdir()] == [_MARKER]:
            (folder / _MARKER).unlink()
        folder.rmdir()


def _unregister_worktree(tree: Path) -> None:
    """Remove a repository's record of this worktree alone.

    `git worktree prune` would also drop the user's own, and `git worktree remove` refuses one that
    was only half made.
    """
    link = tree / ".git"
    with contextlib.suppress(OSError):  # it is no worktree
        record = tree / os.fsdecode(link.read_bytes()).removeprefix("gitdir: ").removesuffix("\n")
        link_back = record / os.fsdecode((record / "gitdir").read_bytes()).removesuffix("\n")
        if record.parent.name == "worktrees" and link_back.samefile(link):
            shutil.rmtree(record)
            record.parent.rmdir()  # only if it is empty, as git does
