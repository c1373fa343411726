"""Decide which changes to files are saves, and which ops they reach. When in doubt, they reach all.

- A file that an op has imported, read or looked for reaches that op.
- Any Python file reaches the ops that start processes, whose imports are not seen.
- A new or deleted Python file reaches all, since it may change what an import finds.
- So do data, settings and native sources, which native code and compilers read unseen.
"""

import contextlib
import importlib.util
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from kernelgauge.tools.watch import processes
from kernelgauge.tools.watch.folders import WatchedFolders
from kernelgauge.tools.watch.stamps import is_source
from kernelgauge.tools.watch.uses import FileUses
from kernelgauge.workers.file_uses import is_data

_POLL_S: Final = 0.3  # between looks at the used files, which may lie outside the watched folders
_QUIET_S: Final = 0.04  # An editor's save has several steps, and "save all" several files.
_LONGEST_SETTLING_S: Final = 0.5
# Native code writes unseen, as `torch.save` does. Once a file that is no source has ended this many
# rounds in a row, it ends no more of them. Otherwise no round would ever finish.
_MOST_ROUNDS_ENDED: Final = 3


@dataclass
class Edit:
    files: set[Path] = field(default_factory=set)
    labels: set[str] = field(default_factory=set)
    reaches_all: bool = False


class Saves:
    def __init__(self, uses: FileUses) -> None:
        self.outputs: set[Path] = set()  # the files and folders that the command itself writes
        self.restless: set[Path] = set()  # those that changed under the last round, and let it run
        self._uses, self._folders = uses, WatchedFolders()
        self._edit = Edit()
        self._polled_at, self._round_began_ns, self._is_in_round = 0.0, time.time_ns(), False
        self._being_written: dict[Path, Path] = {}  # as `processes.writers_of` returns
        self._changed_in_round: set[Path] = set()
        self._rounds_ended: Counter[Path] = Counter()

    def watch(self, folders: Iterable[Path]) -> None:
        self._sort(self._folders.add(folders, self._round_began_ns), {})

    def begin_round(self) -> Edit:
        """Return all that was saved since the last call."""
        self._round_began_ns, self._is_in_round = time.time_ns(), True
        self._edit.reaches_all |= bool(self.restless)
        self.restless = set()
        return self.take()

    def take(self) -> Edit:
        edit, self._edit = self._edit, Edit()
        return edit

    def end_round(self) -> None:
        """Call this once the workers have ended. What changes from now on is not their output."""
        self._folders.expect(self._uses.written)
        self.look(thoroughly=True)
        self._uses.end_round()
        counts = {path: self._rounds_ended[path] + 1 for path in self._changed_in_round}
        self._rounds_ended, self._changed_in_round = Counter(counts), set()
        self._is_in_round = False

    def look(self, *, thoroughly: bool = False) -> bool:
        """Whether there is a save that no round has taken yet."""
        has_events = self._folders.has_events()
        if has_events or thoroughly or time.monotonic() - self._polled_at > _POLL_S:
            if has_events and not self._is_in_round:
                self.settle()
            self._uses.read_log()
            changes, outdated = self._folders.changes(), self._uses.outdated()
            self._uses.read_log()  # A worker logs a write first, so each of those above is known.
            self._sort(changes, outdated)
            self.watch(self._uses.source_folders)
            self._polled_at = time.monotonic()
        return bool(self._edit.files)

    def settle(self) -> None:
        deadline = time.monotonic() + _LONGEST_SETTLING_S
        time.sleep(_QUIET_S)
        while self._folders.has_events() and time.monotonic() < deadline:
            time.sleep(_QUIET_S)

    def close(self) -> None:
        self._folders.close()

    def _is_output(self, path: Path) -> bool:
        if not self.outputs.isdisjoint((path, *path.parents)) and not is_source(path):
            return True
        return self._is_in_round and self._uses.is_written(path)

    def _finished(self, files: set[Path]) -> set[Path]:
        """A file is saved once nothing has it open for writing. So a job's log starts no round."""
        held = self._being_written
        closed = {file for file, link in held.items() if not processes.is_writing(link, file)}
        for file in closed:
            del held[file]
        files = (files | closed) - held.keys()
        writers = processes.writers_of({file for file in files if not is_source(file)})
        for file, link in writers.items():
            if processes.is_in_our_pipeline(link):
                self.outputs.add(file)
            else:
                held[file] = link
        return files - writers.keys()

    def _sort(self, changes: dict[Path, bool], outdated: dict[Path, set[str]]) -> None:
        for path, labels in outdated.items():
            if not self._is_output(path):
                self._add(path, labels=labels)
        data = set()
        for path, is_new_or_deleted in changes.items():
            if self._is_output(path):
                continue
            if path.suffix == ".py":
                self._add(path, reaches_all=is_new_or_deleted)
            elif is_data(path):
                data.add(path)
        for path in self._finished(data):
            self._add(path, reaches_all=True)

    def _add(self, path: Path, labels: Iterable[str] = (), *, reaches_all: bool = False) -> None:
        if not self._is_in_round:
            del self._rounds_ended[path]
        elif not is_source(path):
            self._changed_in_round.add(path)
            if self._rounds_ended[path] >= _MOST_ROUNDS_ENDED:
                self.restless.add(path)
                return
        self._edit.files.add(path)
        self._edit.labels.update(labels)
        self._edit.reaches_all |= reaches_all
        if path.suffix == ".py":
            self._edit.labels |= self._uses.starts_processes
            with contextlib.suppress(OSError):  # Those processes go by its size and its second.
                Path(importlib.util.cache_from_source(str(path))).unlink()
