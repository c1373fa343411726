"""In the command's processes: act when a module is loaded, and put stand-ins for functions."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, Final

from kernelgauge.workers.command.functions import Named

_SCRIPT_NAMES: Final = ("__main__", "__mp_main__")  # A spawned process gives its script the second.

Wrap = Callable[[Named, Any], Any]
"""Takes a function's name and the function, and returns what is to stand in for it."""


class _AroundImport(MetaPathFinder):
    def __init__(
        self, wants: Callable[[str], bool], around: Callable[[ModuleType, Callable[[], None]], None]
    ) -> None:
        self._wants, self._around = wants, around

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if self._wants(name) else []
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_with_hook(module: ModuleType) -> None:
                self._around(module, functools.partial(execute, module))

            spec.loader.exec_module = execute_with_hook  # type: ignore[method-assign]
        return spec


def after_import(hooks: Mapping[str, Callable[[ModuleType], object]]) -> None:
    """Call each hook with the module of its name, before whoever imports that module gets it."""

    def around(module: ModuleType, execute: Callable[[], None]) -> None:
        hook = hooks[module.__name__]
        execute()
        hook(module)

    for name in hooks.keys() & sys.modules.keys():
        hooks[name](sys.modules[name])
    sys.meta_path.insert(0, _AroundImport(hooks.__contains__, around))


def after_torch(hook: Callable[[], None]) -> None:
    """Call `hook` once the command has imported torch, and so has set what torch reads then.

    The hook may import Triton and the harness, so it waits while either is half imported.
    """
    depth, is_due = 0, True

    def wants(name: str) -> bool:
        return is_due and (name in ("torch", "triton") or name.startswith("kernelgauge."))

    def run_if_due() -> None:
        nonlocal is_due
        if is_due and not depth and "torch" in sys.modules:
            is_due = False
            hook()

    def around(_: ModuleType, execute: Callable[[], None]) -> None:
        nonlocal depth
        depth += 1
        try:
            execute()
        finally:
            depth -= 1
        run_if_due()

    sys.meta_path.insert(0, _AroundImport(wants, around))
    run_if_due()


class _OnOneClass:
    """Stands in for a class method, such as `apply`. A subclass still gets its own."""

    def __init__(self, owner: type, original: Any, stand_in: Any) -> None:
        self._owner, self._original, self._stand_in = owner, original, stand_in

    def __get__(self, instance: Any, owner: type) -> Any:
        if owner is self._owner or not isinstance(self._original, classmethod):
            return self._stand_in
        return self._original.__get__(instance, owner)


class _StandIns:
    def __init__(self, names: Sequence[Named], wrap: Wrap) -> None:
        self._names, self._wrap = names, wrap
        self._made: list[Any] = []

    def in_module(self, module_name: str, module: ModuleType) -> None:
        for named in self._names:
            if named.module == module_name:
                self._put(named, module)

    def _put(self, named: Named, module: ModuleType) -> None:
        *path, last = named.name.split(".")
        try:
            owner = functools.reduce(getattr, path, module)
            function = getattr(owner, last)
        except AttributeError:
            return
        if any(function is made for made in self._made):
            return
        self._made.append(stand_in := self._wrap(named, function))
        if isinstance(owner, type):
            if not inspect.isfunction(original := inspect.getattr_static(owner, last, function)):
                stand_in = _OnOneClass(owner, original, stand_in)
            setattr(owner, last, stand_in)
            return
        setattr(owner, last, stand_in)
        for other in list(sys.modules.values()):  # These have imported it already.
            namespace = getattr(other, "__dict__", {})
            for name in [name for name, value in list(namespace.items()) if value is function]:
                namespace[name] = stand_in

    def watch_script(self) -> None:
        """A script is never imported, so it is watched until it has defined the functions."""
        words = {Path(word).name for word in sys.orig_argv[1:]}
        is_spawned = any("multiprocessing." in word for word in words)
        for named in self._names:
            if is_spawned or named.module == "__main__" or words & _as_run(named.module):
                sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        name, code = frame.f_globals.get("__name__"), frame.f_code
        if name not in _SCRIPT_NAMES or "__file__" not in frame.f_globals:
            return None
        script, spec = sys.modules[name], frame.f_globals.get("__spec__")
        as_run = {Path(frame.f_globals["__file__"]).name, getattr(spec, "name", "")}
        waiting = [
            named
            for named in self._names
            if named.module == "__main__" or as_run & _as_run(named.module)
        ]

        def on_line(*_: object) -> Any:
            for named in list(waiting):
                if named.name.partition(".")[0] in vars(script):
                    waiting.remove(named)
                    self._put(named, script)
            if not waiting:
                return sys.settrace(None)
            return on_line

        return on_line if code.co_name == "<module>" else None


def _as_run(module: str) -> set[str]:
    """The words by which a command runs the module as a script."""
    return {module, module.rpartition(".")[2] + ".py"}


def stand_in_for(names: Sequence[Named], wrap: Wrap) -> None:
    """Replace each function, under all its names, as soon as its module or script defines it."""
    stand_ins = _StandIns(names, wrap)
    modules = {named.module for named in names} - {"__main__"}
    after_import({module: functools.partial(stand_ins.in_module, module) for module in modules})
    stand_ins.watch_script()
