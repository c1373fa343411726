"""The files that a process runs, none of which a declaration may replace."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Final

# These part a file's name from the rest of a word, as in `sh -c "python a.py"` or `a.py::test`.
_SEPARATORS: Final = re.compile(r"""[\s;&|<>()=:'"]+""")


def named_in(words: Iterable[str]) -> set[str]:
    """The Python files that exist and that the words of a command name."""
    names = set()
    for word in words:
        names.update([word, *_SEPARATORS.split(word)])
    files = set()
    for name in names:
        with contextlib.suppress(OSError):  # A word may be too long for a file's name.
            if name.endswith(".py") and Path(name).is_file():
                files.add(os.path.realpath(name))
    return files


def imported() -> set[str]:
    """The files of this process's modules. Reading `__dict__` wakes no lazy module."""
    files = (
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    )
    return {str(Path(file).absolute()) for file in files if isinstance(file, str)}


class SourceLog:
    """Lists the sources of one of the command's processes in a folder, for `logged_in`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._modules = folder, 0
        self._logged: set[str] = set()
        self._write(named_in(sys.orig_argv))

    def update(self) -> None:
        if len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            self._write(imported())

    def _write(self, files: set[str]) -> None:
        if self._folder.is_dir():  # A process may outlive the command.
            with (self._folder / f"{os.getpid()}.sources").open("ab") as stream:
                stream.write(b"".join(os.fsencode(file) + b"\0" for file in files - self._logged))
        self._logged |= files


def logged_in(folder: Path) -> set[str]:
    files: set[str] = set()
    for log in folder.glob("*.sources"):
        files.update(map(os.fsdecode, log.read_bytes().split(b"\0")[:-1]))
    return files
