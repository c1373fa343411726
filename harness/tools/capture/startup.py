"""What each Python process of the command runs before its own code, through `sitecustomize`."""

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelgauge.model.options import WAIVABLE
from kernelgauge.tools.capture.functions import Named
from kernelgauge.tools.capture.recorder import Recorder, watch_launches
from kernelgauge.tools.capture.sources import SourceLog

_never_closed = contextlib.ExitStack()


class _AfterImport(MetaPathFinder):
    def __init__(self, hooks: Mapping[str, Callable[[ModuleType], object]]) -> None:
        self._hooks = hooks
        for name in hooks.keys() & sys.modules.keys():
            hooks[name](sys.modules[name])

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if name in self._hooks else []
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                self._hooks[name](module)

            spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


def _stand_in(names: Sequence[str], folder: Path, sources: SourceLog, module: ModuleType) -> bool:
    """Put a recorder under each of these names. Return whether the module has any of them."""
    for name in names:
        *path, last = name.split(".")
        with contextlib.suppress(AttributeError):
            owner = functools.reduce(getattr, path, module)
            if not isinstance(function := getattr(owner, last), Recorder):
                setattr(owner, last, Recorder(function, folder, sources))
    return any(name.partition(".")[0] in vars(module) for name in names)


def _watch_script(stand_in: Callable[[ModuleType], bool]) -> None:
    """A script is never imported, so it is watched until it has defined the function."""

    def on_line(*_: object) -> Any:
        if stand_in(sys.modules["__main__"]):
            return sys.settrace(None)
        return on_line

    sys.settrace(
        lambda frame, *_: on_line if frame.f_globals.get("__name__") == "__main__" else None
    )


def start(folder: str, aliases: Sequence[tuple[str, str]], gpu: str | None) -> None:
    """Emulate `gpu`, if given. Record the calls of the `aliases`, or with none, all launches."""
    if gpu:
        from kernelgauge import bridge

        waived = {str(kind): "only its calls are wanted" for kind in WAIVABLE}
        _never_closed.enter_context(bridge.emulate(gpu, waive=waived))
    sources = SourceLog(Path(folder))
    atexit.register(sources.update)
    names = [Named(*alias) for alias in aliases]
    hooks: dict[str, Callable[[ModuleType], Any]] = {
        module: functools.partial(
            _stand_in, [n.name for n in names if n.module == module], Path(folder), sources
        )
        for module, _ in aliases
    }
    watch = functools.partial(watch_launches, folder=None if hooks else Path(folder))
    sys.meta_path.insert(0, _AfterImport(hooks | {"triton.runtime.jit": watch}))
    for module in hooks:
        as_run = (module, module.rpartition(".")[2] + ".py")
        script = next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "")
        if Path(script).name in as_run:
            _watch_script(hooks[module])
