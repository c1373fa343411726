"""Write a file so that a reader sees all of it or none of it."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device or an open descriptor, which must not be replaced."""
    if not path.exists() or path.is_dir():
        return False
    # /dev/stdout is a link to a link in /proc, which leads to a file if the output is redirected.
    while path.is_symlink():
        if path.parent.resolve().is_relative_to("/proc"):
            return True
        path = path.parent / path.readlink()
    return not path.is_file()


def write_atomically(path: Path, content: str | bytes) -> None:
    """Create the folder if need be. A kill in mid-write leaves the old file as it was.

    A symlink stays, and the file that it names is replaced. A pipe or a device is written to.
    """
    data = content.encode() if isinstance(content, str) else content
    if is_stream(path):
        with path.open("ab") as stream:
            stream.write(data)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
