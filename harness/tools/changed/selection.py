"""Decide which ops `--changed` skips. Nothing here imports torch.

An op is skipped only if two tests agree. All the code that it names must be unchanged, which covers
branches that no case takes. And a few of its cases must do the same on both sides, which covers
code and files that it finds without naming them. When in doubt, an op runs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

import kernelgauge
from kernelgauge.model.native_sources import NATIVE_SOURCES
from kernelgauge.model.op import OpRef
from kernelgauge.model.places import is_harness
from kernelgauge.reports.store.waivers import FOLDER as WAIVERS
from kernelgauge.tools.changed import data, evidence
from kernelgauge.tools.changed.accesses import FileUse, compiled_files
from kernelgauge.tools.changed.snapshot import Snapshot, SnapshotJob, take_snapshot
from kernelgauge.workers import pool
from kernelgauge.workers.checkout import Checkout, worktree_at
from kernelgauge.workers.file_uses import CACHES, is_data
from kernelgauge.workers.git import Repository
from kernelgauge.workers.isolation import Lost

_SETTINGS: Final = {"pyproject.toml", "setup.py", "setup.cfg", "sitecustomize.py"}
_MAY_READ: Final = "it may read {}, which changed"


class _ReachesAll(Exception):
    """Every op must run. Its text says why, as a clause."""


@dataclass(frozen=True)
class Selection:
    unreached: frozenset[str] = frozenset()  # labels
    remarks: Sequence[str] = field(default_factory=list)  # why ops run that may not have changed


def _harness_files(repository: Repository) -> Iterator[Path | None]:
    """The harness's own files in the repository, for when kernelgauge itself is the project."""
    package = Path(kernelgauge.__file__).parent
    for entry in package.iterdir():
        if is_harness(f"kernelgauge.{entry.stem}"):
            files = entry.rglob("*.py") if entry.is_dir() else [entry]
            for file in files:
                yield repository.origin_of(file)


def _is_native(path: Path) -> bool:
    return path.suffix in NATIVE_SOURCES


def _is_unknown_data(path: Path) -> bool:
    """The builds of extensions will show who uses a C++ file."""
    return is_data(path) and not _is_native(path)


def _reaching_all(repository: Repository, changed: Sequence[Path]) -> Path | None:
    harness = set(_harness_files(repository))
    for path in (*changed, *(file for file in repository.untracked if file.name in _SETTINGS)):
        if path.name in _SETTINGS or path in harness or _is_unknown_data(path):
            return path
    return None


def _snapshots(refs: Sequence[OpRef], checkout: Checkout) -> tuple[Snapshot, Snapshot]:
    jobs = [SnapshotJob(refs, checkout, is_base) for is_base in (True, False)]
    sides = {}
    for job, snapshot in pool.run_jobs(take_snapshot, jobs, workers=2):
        if isinstance(snapshot, Lost):
            raise _ReachesAll(f"the two trees could not be compared: {snapshot.message}")
        sides[job.is_base] = snapshot
    if sides[True].effects != sides[False].effects:
        raise _ReachesAll("importing the project does something else now")
    return sides[True], sides[False]


def _not_imported(
    repository: Repository, changed: Sequence[Path], today: Snapshot
) -> tuple[list[Path], list[Path]]:
    """The changed and the new files that ops could use only by reading them.

    The second list has the C++ among them that must be shown to be an extension's.
    """
    loaded = set()
    for file in map(Path.resolve, today.files):
        if origin := repository.origin_of(file):
            loaded.add(origin)
        elif file.is_relative_to(repository.root):  # as in a submodule
            loaded.add(file.relative_to(repository.root))
    paths = [*changed, *repository.untracked, *repository.untracked_in_submodules]
    paths = [path for path in paths if path not in loaded and CACHES.isdisjoint(path.parts)]
    if path := data.beside_code([path for path in paths if not _is_native(path)], loaded):
        raise _ReachesAll(f"the code may read {path}, which changed")
    sources = filter(_is_native, paths)
    return paths, [path for path in sources if path in changed or data.beside_code([path], loaded)]


def _doubt(
    sides: evidence.Sides,
    repository: Repository,
    changed: Sequence[Path],
    files: Sequence[Path],
    words: set[str],
) -> str | None:
    """Why an op must run though all the code that it names is unchanged."""
    base, today = sides[True], sides[False]
    if isinstance(today, Lost):
        return today.message
    if isinstance(base, Lost):
        return base.message
    if differing := base.accesses ^ today.accesses:
        return f"it uses {max(access.path for access in differing)}, which differs"
    # Through an absolute path, both sides have read the same file in the user's tree.
    for path in sorted(access.path for access in today.accesses if access.use is FileUse.READ):
        is_untracked = (repository.root / path).is_file() and path not in repository.tracked
        if path in changed or is_untracked:
            return f"it reads {path}, which may have changed"
    if source := next(filter(_is_native, changed), None):
        if not today.launched or data.unbuilt_source(today.accesses, words):
            return f"it may run code that is built from {source}, which changed"
    if near := data.near_accesses(files, today.accesses, words):
        return _MAY_READ.format(near)
    if base.digest != today.digest:
        return "its cases run other code, or give other results"
    return None


def _compare(
    refs: Sequence[OpRef], checkout: Checkout, changed: Sequence[Path], device: str
) -> Selection:
    repository = checkout.repository
    base, today = _snapshots(refs, checkout)
    files, sources = _not_imported(repository, changed, today)
    doubts, alike = base.doubts | today.doubts, []
    for ref in refs:
        if ref.label in doubts or base.prints[ref.label] != today.prints[ref.label]:
            continue
        if path := data.named(files, today.words[ref.label]):
            doubts[ref.label] = _MAY_READ.format(path)
        else:
            alike.append(ref)
    compiled = base.compiled | today.compiled
    for label, sides in evidence.gather(alike, checkout, device).items():
        for side in sides.values():
            if not isinstance(side, Lost):
                compiled |= compiled_files(side.accesses)
        if why := _doubt(sides, repository, changed, files, today.words[label]):
            doubts[label] = why
    if alike and (unknown := [path for path in sources if path not in compiled]):
        raise _ReachesAll(f"{unknown[0]} changed, and no CUDA extension is seen to use it")
    by_reason: dict[str, list[str]] = {}
    for label, why in sorted(doubts.items()):
        by_reason.setdefault(why.replace(str(checkout.folder), "."), []).append(label)
    return Selection(
        frozenset(ref.label for ref in alike if ref.label not in doubts),
        [f"in doubt, and so run: {', '.join(ops)} ({why})" for why, ops in by_reason.items()],
    )


def select(
    refs: Sequence[OpRef], repository: Repository, commit: str, device: str = "cpu"
) -> Selection:
    changed = [path for path in repository.changed_since(commit) if path.parent.name != WAIVERS]
    try:
        if path := _reaching_all(repository, changed):
            raise _ReachesAll(f"{path} changed")
        with worktree_at(repository, commit) as folder:
            return _compare(refs, Checkout(repository, folder), changed, device)
    except _ReachesAll as reason:
        return Selection(remarks=[f"every op runs, since {reason}"])
