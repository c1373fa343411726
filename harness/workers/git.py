"""What the commands ask of git. Nothing here imports torch."""

import os
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelgauge.model.errors import UsageError

# A hook that runs one of the commands sets these, and they would point git at the user's index.
_LOCAL: frozenset[str] = frozenset({"GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "GIT_PREFIX"})
_SUBMODULE_MODE = "160000 "


def try_git(folder: Path, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    """Run git with no hooks, in English, and with no lock that is not needed."""
    environment = {name: value for name, value in os.environ.items() if name not in _LOCAL}
    try:
        return subprocess.run(
            ["git", "-C", folder, "-c", f"core.hooksPath={os.devnull}", *arguments],
            env=environment | {"LC_ALL": "C", "GIT_OPTIONAL_LOCKS": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
        )
    except FileNotFoundError:
        raise UsageError("git is not installed") from None


def git(folder: Path, *arguments: str | Path) -> str:
    done = try_git(folder, *arguments)
    if done.returncode:
        raise UsageError(f"git {arguments[0]} failed: {done.stderr.strip() or done.stdout.strip()}")
    return done.stdout.removesuffix("\n")


@dataclass(frozen=True)
class Repository:
    root: Path

    @classmethod
    def around(cls, *places: str | Path) -> "Repository":
        """The repository of the first of these paths that exists, or of the working directory."""
        path = next((Path(place) for place in places if Path(place).exists()), Path.cwd()).resolve()
        folder = path if path.is_dir() else path.parent
        done = try_git(folder, "rev-parse", "--show-toplevel")
        if done.returncode:
            why = done.stderr.strip().removeprefix("fatal: ").partition("\n")[0]
            plain = "not a git repository" in why
            raise UsageError(f"{folder} is not in a git repository" if plain else f"git: {why}")
        return cls(Path(done.stdout.removesuffix("\n")))

    def commit(self, revision: str, option: str) -> str:
        done = try_git(
            self.root, "rev-parse", "--verify", "--end-of-options", revision + "^{commit}"
        )
        if done.returncode:
            shallow = git(self.root, "rev-parse", "--is-shallow-repository") == "true"
            hint = ". The clone is shallow, so fetch that commit first" if shallow else ""
            raise UsageError(f"{option}: {self.root} has no revision named {revision}{hint}")
        return done.stdout.strip()

    def worktrees(self) -> list[Path]:
        lines = git(self.root, "worktree", "list", "--porcelain").splitlines()
        return [Path(line.partition(" ")[2]) for line in lines if line.startswith("worktree ")]

    def _paths(self, command: str, *arguments: str) -> list[Path]:
        return [
            Path(name) for name in git(self.root, command, "-z", *arguments).split("\0") if name
        ]

    def changed_since(self, commit: str) -> list[Path]:
        """The tracked files that differ in the working tree, whatever a submodule's `ignore`."""
        options = ("--name-only", "--no-renames", "--no-relative", "--ignore-submodules=untracked")
        changed = self._paths("diff", *options, commit, "--")
        for folder, submodule in self._submodules.items():
            if folder not in changed and submodule.changed_since("HEAD"):  # in one of its own
                changed.append(folder)
        return changed

    @cached_property
    def _submodules(self) -> dict[Path, "Repository"]:
        """The submodules that are checked out."""
        submodules = {}
        for entry in git(self.root, "ls-files", "-z", "--stage").split("\0"):
            folder = Path(entry.partition("\t")[2])
            if entry.startswith(_SUBMODULE_MODE) and (self.root / folder / ".git").exists():
                submodules[folder] = Repository(self.root / folder)
        return submodules

    @cached_property
    def tracked(self) -> frozenset[Path]:
        """The tracked files, including those of submodules."""
        paths = set(self._paths("ls-files"))
        for folder, submodule in self._submodules.items():
            paths.update(folder / path for path in submodule.tracked)
        return frozenset(paths)

    @cached_property
    def untracked_in_submodules(self) -> list[Path]:
        return [
            folder / path
            for folder, submodule in self._submodules.items()
            for path in (*submodule.untracked, *submodule.untracked_in_submodules)
        ]

    @cached_property
    def untracked(self) -> list[Path]:
        return self._paths("ls-files", "--others", "--exclude-standard")

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        by_name = defaultdict(list)
        for path in (*self._paths("ls-files"), *self.untracked):
            if "site-packages" not in path.parts:  # a virtual environment that is not ignored
                by_name[path.name].append(path)
        return dict(by_name)

    def origin_of(self, file: str | Path, module: str | None = None) -> Path | None:
        """The path, from the root, of the file that this is or is an installed copy of."""
        real = Path(file).resolve()
        candidates = self._by_name.get(real.name, [])
        if real.is_relative_to(self.root) and real.relative_to(self.root) in candidates:
            return real.relative_to(self.root)
        depth = module.count(".") + 1 + (real.stem == "__init__") if module else 2
        for path in candidates:
            shared = min(depth, len(path.parts))
            if path.parts[-shared:] == real.parts[-shared:] and (self.root / path).is_file():
                content = real.read_bytes() if real.is_file() else None
                if content == (self.root / path).read_bytes() and (content or shared == depth):
                    return path
        return None
