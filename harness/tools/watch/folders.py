"""Notice which files change in some folders.

An event from the system only says where to look. The change itself is a difference between two
listings, so a save by way of a renamed temporary file is one change, to the file that was saved.
"""

import contextlib
import tempfile
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any, Final

from kernelgauge.model.errors import UsageError
from kernelgauge.tools.watch.stamps import ABSENT, FOLDER, is_ignored, is_source, stamp_of

_STEP_MS: Final = 5
_LONGEST_BURST_MS: Final = 200
_NOT_THE_PROJECTS: Final = ("site-packages", "dist-packages", "node_modules")
_ENVIRONMENT_MARKS: Final = ("pyvenv.cfg", "conda-meta")


def _is_worth_entering(folder: Path) -> bool:
    if folder.name in _NOT_THE_PROJECTS or folder.is_symlink():
        return False
    return all(stamp_of(str(folder / mark)) == ABSENT for mark in _ENVIRONMENT_MARKS)


class WatchedFolders:
    def __init__(self) -> None:
        try:
            import watchfiles
        except ImportError:
            raise UsageError("--watch needs watchfiles: pip install watchfiles") from None
        self._watch = watchfiles.watch
        self._events: Generator[Any, None, None] | None = None
        self._stamps: dict[Path, dict[Path, str]] = {}  # of the entries of each folder
        self._to_list: set[Path] = set()
        self._has_lost_a_folder = False
        # Far more than a project lies below these, so their subfolders are left out.
        self._temporary = Path(tempfile.gettempdir()).resolve()
        self._too_wide = {Path.home(), *Path.home().parents, self._temporary}

    def add(self, roots: Iterable[Path], since_ns: int) -> dict[Path, bool]:
        """Watch these too. Return their files that were changed since then, as `changes` does."""
        changed = {}
        known = set(self._stamps)
        for root in roots:
            if root not in self._stamps and root.is_dir():
                for path in self._list(root):
                    with contextlib.suppress(OSError):
                        if path.stat().st_ctime_ns >= since_ns:
                            changed[path] = False
        if known != set(self._stamps):
            self._subscribe()
        return changed

    def has_events(self) -> bool:
        """Whether anything has happened since the last call."""
        events = next(self._events, ()) if self._events else ()
        for change, name in events:
            # A folder that is deleted and made again has lost its subscription.
            self._has_lost_a_folder |= change.name != "modified" and Path(name) in self._stamps
            self._to_list.update((Path(name), Path(name).parent))
        return bool(events)

    def expect(self, files: Iterable[Path]) -> None:
        """Have `changes` look at these files, though their events may still be on the way."""
        for file in files:
            self._to_list.update(file.parents)

    def changes(self) -> dict[Path, bool]:
        """The files that have changed since the last call, and whether each is new or deleted."""
        changed: dict[Path, bool] = {}
        while self._to_list:
            folders, self._to_list = self._to_list & self._stamps.keys(), set()
            known = set(self._stamps)
            for folder in folders:
                changed |= self._list(folder)
            if self._has_lost_a_folder or known != set(self._stamps):
                self._subscribe()
        return changed

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _list(self, folder: Path) -> dict[Path, bool]:
        before, now, changed = self._stamps.pop(folder, {}), {}, {}
        with contextlib.suppress(OSError):  # It is gone, or is not ours to read.
            paths = [path for path in folder.iterdir() if not is_ignored(path.name)]
            if folder == self._temporary:  # Every program writes here.
                paths = list(filter(is_source, paths))
            now = self._stamps[folder] = {path: stamp_of(str(path)) for path in paths}
        for path in before.keys() | now.keys():
            old, new = before.get(path, ABSENT), now.get(path, ABSENT)
            if old == new:
                continue
            if FOLDER not in (old, new):
                changed[path] = ABSENT in (old, new)
            elif path in self._stamps or (
                folder not in self._too_wide and _is_worth_entering(path)
            ):
                changed |= self._list(path)
        return changed

    def _subscribe(self) -> None:
        """Subscribe anew. Each folder is then listed again, for what happened in between."""
        self.close()
        self._has_lost_a_folder = False
        folders = [folder for folder in self._stamps if folder.is_dir()]
        self._to_list |= self._stamps.keys()
        self._events = self._watch(
            *folders,
            watch_filter=None,
            recursive=False,
            debounce=_LONGEST_BURST_MS,
            step=_STEP_MS,
            rust_timeout=1,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        try:
            self.has_events()  # The library subscribes at the first call.
        except FileNotFoundError:
            if all(folder.is_dir() for folder in folders):
                raise
            self._subscribe()
