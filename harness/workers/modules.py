"""Import the files and modules that declare ops."""

import contextlib
import importlib
import os
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Final

from kernelgauge.model.declare import DECLARED
from kernelgauge.model.errors import (
    Unsupported,
    UsageError,
    describe,
    needs_real_cuda,
    why_unchecked,
)
from kernelgauge.model.gpus import DEFAULT_GPU
from kernelgauge.model.op import Op, OpRef
from kernelgauge.workers import isolation
from kernelgauge.workers.checkout import redirect_imports
from kernelgauge.workers.pool import STARTUP_S
from kernelgauge.workers.sources import Sources, loaded_sources

_GPU_VARIABLE: Final = "KERNELGAUGE_IMPORT_GPU"

_by_file: dict[Path, ModuleType] = {}
_roots: set[Path] = set()  # the folders that were put on `sys.path` for a file's own imports
_listed_at: dict[Path, int] = {}  # each root's time of modification when it was last listed
_first_root: dict[str, Path] = {}  # by a module's name, the first root that was seen to offer it
_shared: dict[Path, set[str]] = defaultdict(set)  # a root's names that another root offers too


class BrokenModule(UsageError):
    """A file or module cannot be imported. That is an error, but the other targets still run."""

    def __init__(self, source: str, message: str, is_unchecked: bool = False) -> None:
        super().__init__(source, message, is_unchecked)
        self.source, self.message = source, message
        self.is_unchecked = is_unchecked  # It needs something that the harness lacks.

    def __str__(self) -> str:
        return self.message

    @property
    def label(self) -> str:
        """What stands for the names of its ops in results and run files."""
        path = Path(self.source)
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def import_as_on(gpu: str) -> None:
    """Name the GPU that modules see at import, in this process and in its workers."""
    os.environ[_GPU_VARIABLE] = gpu


def import_gpu() -> str:
    return os.environ.get(_GPU_VARIABLE, DEFAULT_GPU)


def as_on_a_gpu() -> contextlib.AbstractContextManager[Any]:
    """The setting in which to import a user's module: kernel libraries query the GPU then."""
    import torch

    from kernelgauge import bridge

    if torch.cuda.is_available():
        return contextlib.nullcontext()
    return bridge.impersonate(import_gpu())


@contextlib.contextmanager
def _importing(what: str) -> Iterator[None]:
    key = f"import {what}"
    redirect_imports()
    if lost := isolation.loss_at(key):
        raise BrokenModule(what, f"importing {what} did not end: {lost.message}")
    with as_on_a_gpu() as mode, isolation.guard(key, STARTUP_S):
        try:
            yield
        except SyntaxError as error:
            place = f"{error.filename or what}:{error.lineno}"
            raise BrokenModule(what, f"{place}: syntax error: {error.msg}") from None
        except UsageError as error:
            raise BrokenModule(what, f"{what}: {error}") from None
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # `sys.exit` and `pytest.skip` raise no Exception
            if isinstance(error, Unsupported) or needs_real_cuda(error):
                message = f"{what}: {why_unchecked(error)}"
                raise BrokenModule(what, message, is_unchecked=True) from None
            raise BrokenModule(what, f"importing {what} raised {describe(error)}") from None
        if mode is not None and mode.failed_builds:
            message = f"{what} goes on without an extension: {mode.failed_builds[0]}"
            raise BrokenModule(what, message, is_unchecked=True)


def _index(root: Path) -> None:
    """Note the modules that a folder offers. It is listed again only if it has changed."""
    try:
        changed = root.stat().st_mtime_ns
        if _listed_at.get(root) == changed:
            return
        paths = list(root.iterdir())
    except OSError:
        return
    _listed_at[root] = changed
    for path in paths:
        if path.suffix == ".py" or os.access(path / "__init__.py", os.F_OK):
            first = _first_root.setdefault(path.stem, root)
            if first != root:
                _shared[first].add(path.stem)
                _shared[root].add(path.stem)


def _forget(name: str) -> None:
    if hasattr(sys.modules.pop(name), "__path__"):
        for inner in [loaded for loaded in sys.modules if loaded.startswith(f"{name}.")]:
            del sys.modules[inner]


def _prefer(root: Path) -> None:
    """Let imports find the modules in `root`, even if another target has some of their names."""
    for folder in (str(Path.cwd()), str(root)):  # what `python -m` and `python FILE` would see
        if folder not in sys.path:
            sys.path.insert(0, folder)
            _roots.add(Path(folder))
            _index(Path(folder))
    if root not in _roots:
        return
    sys.path.insert(0, sys.path.pop(sys.path.index(str(root))))
    _index(root)
    for name in _shared[root]:
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        home = file.parent.parent if file.stem == "__init__" else file.parent
        if home != root and home in _roots:
            _forget(name)


def import_file(file: Path) -> ModuleType:
    file = file.resolve()
    if file in _by_file:
        return _by_file[file]
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    _prefer(root)
    name = ".".join(parts)
    module = sys.modules.get(name)
    with _importing(str(file)):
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


def import_part_of(file: Path, run: Callable[[dict[str, Any]], None]) -> ModuleType:
    """A module for a script, in whose namespace `run` executes some of the statements."""
    name = f"{file.stem}_script_{zlib.crc32(bytes(file)):08x}".replace(".", "_")
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    _prefer(file.parent)
    with _importing(str(file)):
        run(vars(module))
    return module


def import_module(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    with _importing(name):
        return importlib.import_module(name)


def import_ahead_of(file: Path, name: str) -> None:
    """Import a module as a file outside any package would, without running that file."""
    _prefer(file.resolve().parent)
    with _importing(name):
        importlib.import_module(name)


def adopt(module: ModuleType, file: Path) -> None:
    """Have `load` use a module that pytest has imported in its own way."""
    _by_file[file.resolve()] = module


def sources() -> Sources:
    """The source files of all that has been imported."""
    return loaded_sources(_roots)


def ops_of(module: ModuleType, *, imported: bool = False) -> list[Op]:
    """The ops that `module` declares, and on request those that it imports."""
    ops = list(vars(module).get(DECLARED, ()))
    if imported:
        ops += [
            value for value in vars(module).values() if isinstance(value, Op) and value not in ops
        ]
    for name, count in Counter(op.name for op in ops).items():
        if count > 1:
            problem = f"{count} ops are named {name}; give each a `name=` of its own"
            raise BrokenModule(str(module.__file__), f"{module.__file__}: {problem}")
    return ops


def load(ref: OpRef) -> Op:
    module = import_module(ref.module) if ref.module else import_file(Path(ref.file))
    ops = ops_of(module, imported=True)
    for op in ops:
        if op.name == ref.name:
            return op
    names = ", ".join(op.name for op in ops) or "none"
    raise UsageError(f"{ref.file} has no op named {ref.name}; it has {names}")
