"""Walk a history's folder, and keep account of each file that is not a usable run."""

import os
import stat
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

from kernelgauge.reports.store.errors import ReportError
from kernelgauge.reports.store.repeats import RepeatDecoder
from kernelgauge.reports.store.runfile import read_run
from kernelgauge.reports.store.schema import Run
from kernelgauge.reports.store.unread import Unread, date_by_counter, examine

# pytest-benchmark stamps a saved run and its --benchmark-json a moment apart.
SAME_MOMENT = timedelta(seconds=10)
_NEVER_RUNS = (".git", "lost+found")


class Folder:
    def __init__(self, source: Path, branch: str | None, left_out: list[Path]) -> None:
        self._source, self._branch, self._left_out = source, branch, left_out
        self.skipped: list[str] = []  # a sentence for each file that was not used
        self.unread: list[Unread] = []  # those of them that may be runs of the branch

    def runs(self) -> Iterator[tuple[Path, Run]]:
        """Each usable run of the branch. Copies of one run count once."""
        if not self._source.is_dir():
            yield self._source, read_run(self._source)
            return
        decoder = RepeatDecoder()
        seen: dict[tuple[str, ...], list[datetime]] = {}
        for path in self._files():
            try:
                _require_json_file(path)
                run = read_run(path, decoder)
            except ReportError as error:
                self._pass_over(path, str(error))
                continue
            if self._branch not in (None, run.branch):
                continue
            identity = (run.id, run.commit, run.shard, run.machine.cpu, run.machine.gpu)
            times = seen.setdefault(identity, [])
            if all(abs(run.time - time) > SAME_MOMENT for time in times):
                times.append(run.time)
                yield path, run
        if not seen:
            which = "run file" if self._branch is None else f"run of the branch {self._branch!r}"
            lines = [f"{self._source} holds no usable {which}", *self.skipped[:10]]
            raise ReportError("\n  ".join(lines))

    def lost_runs(self, usable: dict[Path, Run]) -> Iterator[Unread]:
        """The unread files that are not copies of a usable run, dated as well as they can be."""
        times = {path: run.time for path, run in usable.items()}
        for unread in self.unread:
            if not any(unread.is_copy_of(path, run) for path, run in usable.items()):
                yield date_by_counter(unread, times)

    def _pass_over(self, path: Path, problem: str) -> None:
        self.skipped.append(problem)
        unread = examine(path, problem)
        if unread and (self._branch is None or unread.branch in (None, self._branch)):
            self.unread.append(unread)

    def _files(self) -> Iterator[Path]:
        def unreadable(error: OSError) -> None:
            self.skipped.append(f"{error.filename}: {error.strerror}")
            self.unread.append(Unread(Path(error.filename), self.skipped[-1]))

        # A link to a folder is followed, unless it leads back to or above one that is walked.
        root = Path(os.path.realpath(self._source))
        visited = {os.path.realpath(path) for path in (root, *root.parents, *self._left_out)}
        for folder, folders, names in os.walk(self._source, onerror=unreadable, followlinks=True):
            unvisited = []
            for name in sorted(folders):
                real = os.path.realpath(Path(folder, name))
                if name not in _NEVER_RUNS and real not in visited:
                    visited.add(real)
                    unvisited.append(name)
            folders[:] = unvisited
            yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def _require_json_file(path: Path) -> None:
    try:
        mode = path.stat().st_mode
    except OSError as error:
        raise ReportError(f"{path}: {error.strerror}") from None
    if path.suffix.lower() != ".json" or not stat.S_ISREG(mode):  # a pipe must not be opened
        raise ReportError(f"{path}: not a JSON file")
