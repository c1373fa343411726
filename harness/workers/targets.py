"""Find the ops that a TARGET names."""

import contextlib
import difflib
import importlib.util
import os
import pkgutil
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Final

from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import OpRef
from kernelgauge.workers.checkout import redirect_imports
from kernelgauge.workers.modules import (
    BrokenModule,
    as_on_a_gpu,
    import_file,
    import_module,
    load,
    ops_of,
)

BUNDLED: Final = "kernelgauge.suites"
_NEVER_SEARCHED: Final = {"__pycache__", "build", "dist", "node_modules", "site-packages"}
_DECLARES: Final = re.compile(
    rb"\b(kg|kernelgauge)\.(op|size|kernelbench)\(|from\s+kernelgauge\s+import\s+(\([^)]*|[^\n]*)\bop\b"
)


def may_declare_ops(file: Path) -> bool:
    """Judged from the text, so that searching a folder does not run unrelated scripts."""
    try:
        text = file.read_bytes()
    except OSError:
        return False
    alias = re.search(rb"import\s+kernelgauge\s+as\s+(\w+)", text)
    return bool(_DECLARES.search(text) or (alias and alias[1] + b".op(" in text))


def _module_exists(name: str) -> bool:
    if not all(part.isidentifier() for part in name.split(".")):
        return False
    parent = name.rpartition(".")[0]
    if parent and not (_module_exists(parent) and hasattr(import_module(parent), "__path__")):
        return False
    here = not parent and any(Path(name + end).exists() for end in (".py", "/__init__.py"))
    return here or name in sys.modules or importlib.util.find_spec(name) is not None


def _refs(module: ModuleType, by_name: bool, *, imported: bool = False) -> list[OpRef]:
    file = str(Path(module.__file__ or "").resolve())
    ops = ops_of(module, imported=imported)
    return [OpRef(op.name, file, module.__name__ if by_name else None) for op in ops]


class _Finder:
    """Goes on past a module that cannot be imported, and keeps a list of those."""

    def __init__(self) -> None:
        self.broken: list[BrokenModule] = []

    @contextlib.contextmanager
    def noting_broken(self) -> Iterator[None]:
        try:
            yield
        except BrokenModule as error:
            self.broken.append(error)

    def _in_module(self, name: str) -> list[OpRef]:
        module = import_module(name)
        refs = _refs(module, by_name=True)
        for inner in pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}."):
            spec = importlib.util.find_spec(inner.name)
            if inner.ispkg or (spec and spec.origin and may_declare_ops(Path(spec.origin))):
                with self.noting_broken():
                    refs += self._in_module(inner.name)
        return refs

    def _in_folder(self, folder: Path) -> list[OpRef]:
        refs = []
        for path in sorted(folder.iterdir()):
            if path.name.startswith(".") or path.name in _NEVER_SEARCHED:
                continue
            if path.is_dir() and not path.is_symlink() and not (path / "pyvenv.cfg").exists():
                refs += self._in_folder(path)
            elif path.suffix == ".py" and may_declare_ops(path):
                with self.noting_broken():
                    refs += _refs(import_file(path), by_name=False)
        return refs

    def in_place(self, place: str) -> list[OpRef]:
        path = Path(place).expanduser()
        if path.is_file():
            if path.suffix != ".py":
                raise UsageError(f"{place} is not a Python file")
            return _refs(import_file(path), by_name=False, imported=True)
        if path.is_dir() and ((refs := self._in_folder(path)) or self.broken):
            return refs
        if place.isidentifier() and _module_exists(f"{BUNDLED}.{place}"):
            return [ref for ref in self._in_module(f"{BUNDLED}.{place}") if ref.name == place]
        if path.is_dir():
            return []
        if path.suffix == ".py" or os.sep in place:
            raise UsageError(f"no such file or folder: {place}")
        if _module_exists(place):
            return self._in_module(place) or _refs(
                import_module(place), by_name=True, imported=True
            )
        bundled = self._in_module(BUNDLED)
        if refs := [ref for ref in bundled if ref.name == place]:
            return refs
        close = difflib.get_close_matches(place, [ref.name for ref in bundled], 1)
        hint = f"did you mean {close[0]}?" if close else "`kernelgauge list` shows the bundled ops"
        raise UsageError(f"no file, folder, module or bundled op is named {place}; {hint}")


def find_ops(targets: Sequence[str] | None) -> tuple[list[OpRef], list[BrokenModule]]:
    """The ops of all targets, each once, and the modules that could not be imported.

    No target means the bundled suites.
    """
    redirect_imports()
    found: dict[tuple[Path, str], OpRef] = {}
    broken: dict[str, BrokenModule] = {}
    for target in targets or [BUNDLED]:
        place, _, name = target.partition("::")
        finder, refs = _Finder(), []
        # Entering that setting registers every custom op again, so all the imports share one.
        with as_on_a_gpu(), finder.noting_broken():
            refs = finder.in_place(place)
        broken |= {error.source: error for error in finder.broken}
        if not refs and not finder.broken:
            raise UsageError(f"{place} declares no ops: decorate a builder with @kg.op(...)")
        if name and not finder.broken and name not in (names := [ref.name for ref in refs]):
            raise UsageError(f"{place} has no op named {name}; it has {', '.join(names)}")
        for ref in refs:
            if not name or ref.name == name:
                found.setdefault((load(ref).file.resolve(), ref.name), ref)
    return _told_apart(list(found.values())), list(broken.values())


def discover(targets: Sequence[str] | None) -> list[OpRef]:
    """Like `find_ops`, but a module that cannot be imported raises."""
    refs, broken = find_ops(targets)
    if broken:
        raise broken[0]
    return refs


def _told_apart(refs: list[OpRef]) -> list[OpRef]:
    """Give ops of one name as much of their files' paths as tells them apart."""
    for depth in (1, 2, None):
        counts = Counter(ref.label for ref in refs)
        refs = [
            replace(ref, prefix="/".join(Path(ref.file).with_suffix("").parts[-(depth or 0) :]))
            if counts[ref.label] > 1
            else ref
            for ref in refs
        ]
    return refs


def target_of(ref: OpRef) -> str:
    """What names this op alone, from the working directory."""
    if ref.module and ref.module.startswith(f"{BUNDLED}."):
        return ref.name
    return f"{ref.module or os.path.relpath(ref.file)}::{ref.name}"
