"""Decide which ops `--changed` skips. When in doubt, an op runs. Nothing here imports torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

import kernelgauge
from kernelgauge.model.op import OpRef
from kernelgauge.reports.store.waivers import FOLDER as WAIVERS
from kernelgauge.runner.changes.snapshot import Snapshot, SnapshotJob, take_snapshot
from kernelgauge.runner.git import Repository
from kernelgauge.runner.process import pool
from kernelgauge.runner.process.checkout import Checkout, is_harness, worktree_at
from kernelgauge.runner.process.isolation import Lost

# A tracked file of any other sort may be a setting, a version, native code or data.
_PROSE: Final = {".md", ".rst", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".pdf", ".ipynb"}
_ABOUT_THE_PROJECT: Final = {"LICENSE", "NOTICE", "AUTHORS", "CODEOWNERS", "README", ".gitignore"}
_SETTINGS: Final = {"pyproject.toml", "setup.py", "setup.cfg", "sitecustomize.py"}
_CACHES: Final = {"__pycache__", ".kernelgauge", ".hypothesis", ".pytest_cache"}


@dataclass(frozen=True)
class Selection:
    unreached: frozenset[str] = frozenset()  # labels
    remarks: Sequence[str] = field(default_factory=list)  # why ops run that may not have changed


def _is_prose(path: Path) -> bool:
    return path.suffix.lower() in _PROSE or path.stem in _ABOUT_THE_PROJECT


def _harness_files(repository: Repository) -> Iterator[Path | None]:
    """There are some where kernelgauge itself is the project."""
    package = Path(kernelgauge.__file__).parent
    for entry in package.iterdir():
        if is_harness(f"kernelgauge.{entry.stem}"):
            for file in entry.rglob("*.py") if entry.is_dir() else [entry]:
                yield repository.origin_of(file)


def _reaching_all(repository: Repository, changed: Sequence[Path]) -> Path | None:
    harness = set(_harness_files(repository))
    for path in (*changed, *(one for one in repository.untracked if one.name in _SETTINGS)):
        if (
            path.name in _SETTINGS
            or path in harness
            or not (path.suffix == ".py" or _is_prose(path))
        ):
            return path
    return None


def _named_data(repository: Repository, paths: Sequence[Path], today: Snapshot) -> Path | None:
    """A file that is not imported, and that the code may read: it names it, or lies beside it."""
    loaded = {repository.origin_of(file) for file in today.files}
    folders = {one.parent for one in loaded if one} - {Path()}
    text = b"\n".join(file.read_bytes() for file in today.files)
    for path in (one for one in paths if one not in loaded and _CACHES.isdisjoint(one.parts)):
        quoted = (
            mark + bytes(Path(path.name)) + end for end in (b'"', b"'") for mark in (end, b"/")
        )
        is_data = path.suffix != ".py" and not _is_prose(path)
        if any(one in text for one in quoted) or (is_data and not folders.isdisjoint(path.parents)):
            return path
    return None


def select(refs: Sequence[OpRef], repository: Repository, commit: str) -> Selection:
    changed = [one for one in repository.changed_since(commit) if one.parent.name != WAIVERS]
    if path := _reaching_all(repository, changed):
        return Selection(remarks=[f"every op runs, since {path} changed"])
    with worktree_at(repository, commit) as folder:
        jobs = [SnapshotJob(refs, Checkout(repository, folder), side) for side in (True, False)]
        sides = {job.is_base: one for job, one in pool.run_jobs(take_snapshot, jobs, workers=2)}
    base, today = sides[True], sides[False]
    if isinstance(base, Lost) or isinstance(today, Lost):
        lost = next(one for one in (base, today) if isinstance(one, Lost))
        return Selection(
            remarks=[f"every op runs, since the two trees could not be compared: {lost.message}"]
        )
    if path := _named_data(repository, [*changed, *repository.untracked], today):
        return Selection(remarks=[f"every op runs, since the code may read {path}, which changed"])
    if base.effects != today.effects:
        return Selection(
            remarks=["every op runs, since importing the project does something else now"]
        )
    same = frozenset(label for label, one in today.prints.items() if base.prints.get(label) == one)
    doubts = {
        label: why.replace(str(folder), ".") for label, why in base.doubts.items()
    } | today.doubts
    by_reason: dict[str, list[str]] = {}
    for label, why in doubts.items():
        by_reason.setdefault(why, []).append(label)
    return Selection(
        same, [f"in doubt, and so run: {', '.join(ops)} ({why})" for why, ops in by_reason.items()]
    )
