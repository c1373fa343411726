"""Record the project's code that runs, however it was found."""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, Final

from triton.runtime.jit import JITCallable

from kernelgauge.bridge.torch.dispatch.tracing import untraced
from kernelgauge.tools.changed.ownership import Ownership

_CONSTANTS: Final = (bool, int, float, str)


class CallRecorder:
    def __init__(self, owner: Ownership) -> None:
        self._owner = owner
        self._met: dict[int, Any] = {}  # by id, in the order in which they were first met
        self._foreign_files: set[Any] = set()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        before = sys.gettrace()
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            threading.settrace(before)

    @untraced
    def _on_call(self, frame: FrameType, event: str, argument: Any) -> None:
        # This runs for every call that the emulator makes, so the usual answer must come quickly.
        file = frame.f_globals.get("__file__")
        if file in self._foreign_files:
            return
        if not self._owner.owns_frame(frame):
            if file == frame.f_code.co_filename:
                self._foreign_files.add(file)
            return
        code = frame.f_code
        # The values that a function is given, or closes over, may come from code that no op names.
        given = list(frame.f_locals.values())
        if id(code) not in self._met:
            constants = [value for value in given if type(value) in _CONSTANTS]
            self._met[id(code)] = (_without_closure(code, frame.f_globals), constants)
        for value in given:
            if self._is_of_the_project(value):
                self._met.setdefault(id(value), value)

    def _is_of_the_project(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, FunctionType | MethodType | JITCallable):
            return False  # it is recorded if it runs
        home = sys.modules.get((value if issubclass(kind, type) else kind).__module__)
        return isinstance(home, ModuleType) and self._owner.owns(home)

    def reached(self) -> list[Any]:
        """What ran, in a process that has run nothing else."""
        return [*self._met.values(), *self._compiled()]

    def _compiled(self) -> list[Any]:
        """Triton's functions never run as Python. It hashes each before it compiles it."""
        found = []
        for value in gc.get_objects():
            if issubclass(type(value), JITCallable) and getattr(value, "hash", None):
                if self._owner.owns_function(value.fn):
                    found.append(value)
        return sorted(found, key=lambda function: (function.__qualname__, function.src))


def _without_closure(code: CodeType, scope: dict[str, Any]) -> FunctionType:
    """One decorator's wrappers share their code, so a frame does not say which of them it is."""
    return FunctionType(code, scope, closure=tuple(CellType() for _ in code.co_freevars))
