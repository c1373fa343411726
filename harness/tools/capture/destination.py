"""Where a declaration is written, so that neither a user's file nor the recording is lost."""

import contextlib
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from kernelgauge.model.errors import UsageError
from kernelgauge.reports.store.files import is_stream


def _content(path: Path) -> bytes | None:
    """None if the path names something that cannot be read as a file."""
    if not path.exists():
        return b""
    try:
        return path.read_bytes() if path.is_file() else None
    except OSError:
        return None


class Destination:
    def __init__(self, path: Path, *, force: bool) -> None:
        """Make this before the command runs, since `force` covers only what is there now."""
        self.path, self._is_stream = path, is_stream(path)
        self._before = _content(path)
        if self._is_stream:
            return
        if self._before is None:
            raise UsageError(f"{path} cannot be read: name another file")
        if self._before and not force:
            raise UsageError(f"{path} exists: name another file, or replace it with --force")

    def _is_among(self, sources: Iterable[str]) -> bool:
        if self._is_stream or not self.path.exists():
            return False
        for file in sources:
            with contextlib.suppress(OSError):  # A module may come from an archive.
                if self.path.samefile(file):
                    return True
        return False

    def refuse_if_among(self, sources: Iterable[str]) -> None:
        if self._is_among(sources):
            raise UsageError(
                f"{self.path} is a source of the kernel, the reference or the command, which even "
                "--force does not replace: name another file"
            )

    def obstacle(self, sources: Iterable[str]) -> str | None:
        """Why the path must now be left alone, as a clause."""
        if self._is_stream:
            return None
        if _content(self.path) not in (self._before, b""):
            return "was saved while capture ran"
        return "is a source that the command ran" if self._is_among(sources) else None

    def beside(self) -> Path:
        """A name in the same folder that nothing has."""
        paths = (self.path.with_stem(f"{self.path.stem}_{at}") for at in itertools.count(2))
        return next(path for path in paths if not os.path.lexists(path))
