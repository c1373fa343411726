"""Run users' code as it was at another commit, from a git worktree of our own.

Changing directory is not enough: an installed package, editable or not, would still be today's. So
each import that would load a file of the repository, or a copy of one, loads the worktree's.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any, Final

from kernelgauge.model.native_sources import SourceRedirect
from kernelgauge.model.op import OpRef
from kernelgauge.model.places import is_harness
from kernelgauge.workers.git import Repository, git
from kernelgauge.workers.scratch import remove_if_abandoned, scratch_folder

_VARIABLE: Final = "KERNELGAUGE_CHECKOUT"


@dataclass(frozen=True)
class Checkout:
    repository: Repository
    folder: Path
    borrows: bool = False  # a file that the commit lacks is taken from the user's tree

    def counterpart(self, file: str | Path, module: str | None = None) -> Path:
        """Where a file of the user's is at this commit. It need not exist."""
        origin = self.repository.origin_of(file, module)
        if origin is None or (self.borrows and not (self.folder / origin).exists()):
            return Path(file)
        return self.folder / origin

    def counterpart_of(self, ref: OpRef) -> OpRef:
        return replace(ref, file=str(self.counterpart(ref.file, ref.module)))

    def folder_for(self, folder: Path) -> Path | None:
        root, real = self.repository.root, folder.resolve()
        there = self.folder / real.relative_to(root) if real.is_relative_to(root) else None
        return there if there and there.is_dir() else None

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """For this process and the workers that it starts, none of which has imported user code."""
        os.environ[_VARIABLE] = json.dumps(
            [str(self.repository.root), str(self.folder), self.borrows]
        )
        try:
            with contextlib.chdir(self.folder_for(Path.cwd()) or self.folder):
                yield
        finally:
            del os.environ[_VARIABLE]


@contextlib.contextmanager
def worktree_at(repository: Repository, commit: str) -> Iterator[Path]:
    """The worktree lies in a scratch folder, whose removal also takes it off git's list."""
    for earlier in repository.worktrees():  # a killed run may have had another temporary folder
        remove_if_abandoned(earlier.parent)
    with scratch_folder() as scratch:
        folder = scratch / (repository.root.name or "tree")
        git(repository.root, "worktree", "add", "--quiet", "--detach", folder, commit)
        yield folder


class _Redirect(MetaPathFinder, SourceRedirect):
    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout

    def source_for(self, path: Path) -> Path:
        """A worktree has no submodules, so their headers come from the user's tree."""
        checkout, real = self._checkout, path.resolve()
        root, folder = checkout.repository.root, checkout.folder.resolve()
        base = next((base for base in (folder, root) if real.is_relative_to(base)), None)
        if base is None:
            return path
        there, today = checkout.folder / real.relative_to(base), root / real.relative_to(base)
        if there.is_file() or (there.is_dir() and any(there.iterdir())):
            return there
        return today if today.is_dir() or (checkout.borrows and today.exists()) else there

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or not spec.has_location or not spec.origin or is_harness(name):
            return spec
        if Path(spec.origin).is_relative_to(self._checkout.folder):
            return spec
        there = self._checkout.counterpart(spec.origin, name)
        if there == Path(spec.origin):
            return spec
        if not there.exists():
            raise ModuleNotFoundError(f"No module named {name!r} at this commit", name=name)
        # The package's own folder comes second, for built files that git ignores.
        folders = spec.submodule_search_locations
        folders = None if folders is None else [str(there.parent), *folders]
        return spec_from_file_location(name, there, submodule_search_locations=folders)


@cache
def _redirect(setting: str) -> None:
    root, folder, borrows = json.loads(setting)
    checkout = Checkout(Repository(Path(root)), Path(folder), borrows)
    # Cached bytecode misses a checkout of a file of the same size within the same second.
    sys.dont_write_bytecode = True
    sys.path[:0] = map(str, filter(None, (checkout.folder_for(Path(entry)) for entry in sys.path)))
    sys.meta_path.insert(0, _Redirect(checkout))


def redirect_imports() -> None:
    """Call this before importing users' code. It acts only under `Checkout.entered`."""
    if _VARIABLE in os.environ:
        _redirect(os.environ[_VARIABLE])
