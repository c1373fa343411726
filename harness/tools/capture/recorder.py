"""In the command's processes: record the calls of one function, or else who launches kernels."""

import functools
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, Final

from kernelgauge.model.errors import describe
from kernelgauge.model.places import is_users_file
from kernelgauge.model.tree import leaves
from kernelgauge.tools.capture.seen import IdleCall, SeenLaunch
from kernelgauge.tools.capture.sources import SourceLog
from kernelgauge.workers.command.functions import by_name, signature_of
from kernelgauge.workers.command.records import keep

# Summarising a call waits for the GPU. With these limits, only the start of a long run is slowed.
_CALLS_OF_A_FORM: Final = 3
_MOST_CALLS: Final = 1000
_TESTS: Final = re.compile(r"(^|[.:])_?test_|_test:")

_launches: Counter[int] = Counter()  # by thread


def _form(value: Any) -> str:
    if hasattr(value, "requires_grad"):
        return f"{value.shape} {value.dtype} {value.requires_grad}"
    return repr(value) if isinstance(value, int | float | str) else type(value).__name__


class Recorder:
    """Stands in for the function, under each of its names."""

    def __init__(self, function: Callable[..., Any], folder: Path, sources: SourceLog) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._folder, self._sources = function, folder, sources
        self._forms: Counter[str] = Counter()
        self._thread = threading.local()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_function"), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._thread, "inside", False) or self._forms.total() >= _MOST_CALLS:
            return self._function(*args, **kwargs)
        finish = self._begin(args, kwargs)
        self._thread.inside, before = True, _launches[threading.get_ident()]
        try:
            result = self._function(*args, **kwargs)
        except Exception as error:  # a call that it refuses is no example
            if finish:
                keep(self._folder, f"it raised {describe(error)}")
            raise
        finally:
            self._thread.inside = False
        if finish:
            call = {name: summary() for name, summary in finish.items()}
            is_idle = _launches[threading.get_ident()] == before
            keep(self._folder, IdleCall(call) if is_idle else call)
            self._sources.update()  # The process may never exit in good order.
        return result

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        import torch

        from kernelgauge.tools.capture.summary import summarise

        try:
            given = by_name(signature_of(self._function), args, kwargs)
            form = str([(path, _form(leaf)) for path, leaf in leaves(given).items()])
            in_graph = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            if self._forms[form] == _CALLS_OF_A_FORM or in_graph:
                return {}
            self._forms[form] += 1
            return {name: summarise(value) for name, value in given.items()}
        except Exception as error:  # the command must run as it would
            keep(self._folder, describe(error))
            return {}


def _callers(frame: FrameType | None) -> tuple[str, ...]:
    """The launching library's functions on the stack. A backward pass has none to offer."""
    found: list[str] = []
    while frame is not None:
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        if module == "__main__":
            module = Path(code.co_filename).stem
        name = f"{module}:{re.sub(r'[.]forward$', '.apply', code.co_qualname)}"
        is_method = code.co_varnames[:1] == ("self",)
        if code.co_name == "backward" and code.co_varnames[:1] == ("ctx",):
            return ()
        if is_users_file(code.co_filename) and not (
            "<" in name or is_method or _TESTS.search(name)
        ):
            if re.split("[.:]", name)[0] == re.split("[.:]", (found or [name])[0])[0]:
                found.append(name)
        frame = frame.f_back
    return tuple(found)


class LaunchLog:
    """Counts launches, and with a `folder` records who makes them."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._seen: set[SeenLaunch] = set()

    def _add(self, kernel: str) -> None:
        _launches[threading.get_ident()] += 1
        if self._folder is not None:
            launch = SeenLaunch(kernel, _callers(sys._getframe(1)))
            if launch not in self._seen:
                self._seen.add(launch)
                keep(self._folder, launch)

    def watch_triton(self, jit: Any) -> None:
        subscript = jit.KernelInterface.__getitem__

        def watched(kernel: Any, grid: Any) -> Any:
            inner = kernel
            while hasattr(inner, "fn"):  # through autotuners and heuristics
                inner = inner.fn
            self._add(getattr(inner, "__name__", ""))
            return subscript(kernel, grid)

        jit.KernelInterface.__getitem__ = watched

    def watch_cuda(self, launch: Any) -> None:
        """`launch` is the module of the front end for CUDA C++, which only the emulator uses."""
        compile_call = launch.CudaCall.compile

        def watched(call: Any, gpu: Any) -> Any:
            self._add(call.name)
            return compile_call(call, gpu)

        launch.CudaCall.compile = watched
