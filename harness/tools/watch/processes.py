"""What /proc says of other processes: which write a file, and which a killed job has left."""

import contextlib
import os
import signal
from collections.abc import Collection, Iterator
from pathlib import Path

from kernelgauge.tools.watch.recording import LOG_VARIABLE


def _processes() -> Iterator[Path]:
    return (folder for folder in Path("/proc").iterdir() if folder.name.isdigit())


def is_writing(descriptor: Path, file: Path) -> bool:
    """Whether a link in /proc/PID/fd stands for that file, opened for writing."""
    try:
        return descriptor.readlink() == file and bool(descriptor.lstat().st_mode & 0o200)
    except OSError:
        return False


def writers_of(files: Collection[Path]) -> dict[Path, Path]:
    """For each of the files that is open for writing, one such link."""
    found = {}
    for process in _processes() if files else ():
        with contextlib.suppress(OSError):  # It has ended, or is another user's.
            for descriptor in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if (file := descriptor.readlink()) in files and is_writing(descriptor, file):
                        found[file] = descriptor
    return found


def is_in_our_pipeline(descriptor: Path) -> bool:
    """Whether the link is that of a process that reads this one's output, as `tee` does."""
    process = descriptor.parents[1]
    ours = {_pipe_at(Path("/proc/self"), 1), _pipe_at(Path("/proc/self"), 2)}
    feeds = {_pipe_at(other, 1): _pipe_at(other, 0) for other in _processes()}
    pipe = _pipe_at(process, 0)
    while pipe and pipe not in ours:
        pipe = feeds.pop(pipe, None)
    return pipe is not None


def _pipe_at(process: Path, number: int) -> str | None:
    with contextlib.suppress(OSError):
        if (name := str((process / "fd" / str(number)).readlink())).startswith("pipe:"):
            return name
    return None


def kill_strays(log: Path) -> None:
    """Ninja's compilers leave the worker's process group, and would go on building old code."""
    mark = os.fsencode(f"{LOG_VARIABLE}={log}")
    for process in _processes():
        with contextlib.suppress(OSError):
            if mark in (process / "environ").read_bytes().split(b"\0"):
                os.kill(int(process.name), signal.SIGKILL)
