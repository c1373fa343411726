"""Find the ops that a TARGET names."""

import contextlib
import difflib
import importlib
import importlib.util
import os
import pkgutil
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Final

from kernelgauge.model.declare import DECLARED
from kernelgauge.model.errors import DeclarationError, UsageError, describe
from kernelgauge.model.op import Op, OpRef

BUNDLED: Final = "kernelgauge.suites"
_NEVER_SEARCHED: Final = {"__pycache__", "build", "dist", "node_modules", "site-packages"}
_DECLARES: Final = re.compile(
    rb"\b(kg|kernelgauge)\.(op|size)\(|from\s+kernelgauge\s+import\s+(\([^)]*|[^\n]*)\bop\b"
)
_GPU_VARIABLE: Final = "KERNELGAUGE_IMPORT_GPU"

_by_file: dict[Path, ModuleType] = {}


def may_declare_ops(file: Path) -> bool:
    """Judged from the text, so that searching a folder does not run unrelated scripts."""
    try:
        text = file.read_bytes()
    except OSError:
        return False
    alias = re.search(rb"import\s+kernelgauge\s+as\s+(\w+)", text)
    return bool(_DECLARES.search(text) or (alias and alias[1] + b".op(" in text))


def import_as_on(gpu: str) -> None:
    """Name the GPU that modules see at import, in this process and in its workers."""
    os.environ[_GPU_VARIABLE] = gpu


def as_on_a_gpu() -> contextlib.AbstractContextManager[object]:
    """The setting in which to import a user's module: kernel libraries query the GPU then."""
    import torch

    from kernelgauge import bridge

    if torch.cuda.is_available():
        return contextlib.nullcontext()
    return bridge.impersonate(os.environ.get(_GPU_VARIABLE, bridge.DEFAULT_GPU))


@contextlib.contextmanager
def _importing(what: object) -> Iterator[None]:
    try:
        with as_on_a_gpu():
            yield
    except SyntaxError as error:
        place = f"{error.filename or what}:{error.lineno}"
        raise UsageError(f"{place}: syntax error: {error.msg}") from None
    except DeclarationError as error:
        raise DeclarationError(f"{what}: {error}") from None
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"importing {what} raised {describe(error)}") from None


def _import_file(file: Path) -> ModuleType:
    file = file.resolve()
    if file in _by_file:
        return _by_file[file]
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    for folder in (str(Path.cwd()), str(root)):  # what `python -m` and `python FILE` would see
        if folder not in sys.path:
            sys.path.insert(0, folder)
    name = ".".join(parts)
    module = sys.modules.get(name)
    with _importing(file):
        if module is None and len(parts) > 1:
            module = importlib.import_module(name)
        if module is None or Path(getattr(module, "__file__", None) or "").resolve() != file:
            unique = f"{file.stem}_{zlib.crc32(bytes(file)):08x}".replace(".", "_")
            module = _execute(file, unique if module or "." in name else name)
    _by_file[file] = module
    return module


def _execute(file: Path, name: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    try:
        # From source: cached bytecode misses an edit of the same size within the same second.
        exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _import_module(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    with _importing(name):
        return importlib.import_module(name)


def _module_exists(name: str) -> bool:
    if not all(part.isidentifier() for part in name.split(".")):
        return False
    parent = name.rpartition(".")[0]
    if parent and not (_module_exists(parent) and hasattr(_import_module(parent), "__path__")):
        return False
    here = not parent and any(Path(name + end).exists() for end in (".py", "/__init__.py"))
    return here or name in sys.modules or importlib.util.find_spec(name) is not None


def ops_of(module: ModuleType, *, imported: bool = False) -> list[Op]:
    """The ops that `module` declares, and on request those that it imports."""
    ops = list(vars(module).get(DECLARED, ()))
    if imported:
        ops += [one for one in vars(module).values() if isinstance(one, Op) and one not in ops]
    for name, count in Counter(op.name for op in ops).items():
        if count > 1:
            raise DeclarationError(
                f"{module.__file__}: {count} ops are named {name}; give each a `name=` of its own"
            )
    return ops


def _refs(module: ModuleType, by_name: bool, *, imported: bool = False) -> list[OpRef]:
    file = str(Path(module.__file__ or "").resolve())
    ops = ops_of(module, imported=imported)
    return [OpRef(op.name, file, module.__name__ if by_name else None) for op in ops]


def _in_module(name: str) -> list[OpRef]:
    module = _import_module(name)
    refs = _refs(module, by_name=True)
    for inner in pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}."):
        spec = importlib.util.find_spec(inner.name)
        if inner.ispkg or (spec and spec.origin and may_declare_ops(Path(spec.origin))):
            refs += _in_module(inner.name)
    return refs


def _in_folder(folder: Path) -> list[OpRef]:
    refs = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in _NEVER_SEARCHED:
            continue
        if path.is_dir() and not path.is_symlink() and not (path / "pyvenv.cfg").exists():
            refs += _in_folder(path)
        elif path.suffix == ".py" and may_declare_ops(path):
            refs += _refs(_import_file(path), by_name=False)
    return refs


def _in_place(place: str) -> list[OpRef]:
    path = Path(place).expanduser()
    if path.is_file():
        if path.suffix != ".py":
            raise UsageError(f"{place} is not a Python file")
        return _refs(_import_file(path), by_name=False, imported=True)
    if path.is_dir() and (refs := _in_folder(path)):
        return refs
    if place.isidentifier() and _module_exists(f"{BUNDLED}.{place}"):
        return [ref for ref in _in_module(f"{BUNDLED}.{place}") if ref.name == place]
    if path.is_dir():
        return []
    if path.suffix == ".py" or os.sep in place:
        raise UsageError(f"no such file or folder: {place}")
    if _module_exists(place):
        return _in_module(place) or _refs(_import_module(place), by_name=True, imported=True)
    bundled = _in_module(BUNDLED)
    if refs := [ref for ref in bundled if ref.name == place]:
        return refs
    close = difflib.get_close_matches(place, [ref.name for ref in bundled], 1)
    hint = f"did you mean {close[0]}?" if close else "`kernelgauge list` shows the bundled ops"
    raise UsageError(f"no file, folder, module or bundled op is named {place}; {hint}")


def discover(targets: Sequence[str] | None) -> list[OpRef]:
    """The ops of all targets, each once. No target means the bundled suites."""
    found: dict[tuple[Path, str], OpRef] = {}
    for target in targets or [BUNDLED]:
        place, _, name = target.partition("::")
        refs = _in_place(place)
        if not refs:
            raise UsageError(f"{place} declares no ops: decorate a builder with @kg.op(...)")
        if name and name not in (names := [ref.name for ref in refs]):
            raise UsageError(f"{place} has no op named {name}; it has {', '.join(names)}")
        for ref in refs:
            if not name or ref.name == name:
                found.setdefault((load(ref).file.resolve(), ref.name), ref)
    return list(found.values())


def load(ref: OpRef) -> Op:
    module = _import_module(ref.module) if ref.module else _import_file(Path(ref.file))
    ops = ops_of(module, imported=True)
    for op in ops:
        if op.name == ref.name:
            return op
    names = ", ".join(op.name for op in ops) or "none"
    raise UsageError(f"{ref.file} has no op named {ref.name}; it has {names}")


def series_names(refs: Sequence[OpRef]) -> list[str]:
    """A name for each op in a run file: its own, with as much of its path as tells it apart."""
    names = [ref.name for ref in refs]
    for depth in (1, 2, None):
        counts = Counter(names)
        names = [
            name
            if counts[name] == 1
            else "/".join(Path(ref.file).with_suffix("").parts[-(depth or 0) :]) + f"::{ref.name}"
            for name, ref in zip(names, refs, strict=True)
        ]
    return names
