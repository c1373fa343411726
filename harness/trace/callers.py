"""Say who made a call: the user's lines, and the module of the model."""

import sys
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any, Final

import torch

from kernelgauge.model.places import is_users_file
from kernelgauge.trace.journal import CallSite
from kernelgauge.workers.sources import is_installed

_MOST_LINES: Final = 6
_MODULE_CALL: Final = torch.nn.Module._wrapped_call_impl.__code__


@dataclass(frozen=True)
class Callers:
    """It is quick to make, and keeps no frame and no model alive."""

    lines: tuple[tuple[str, int], ...]  # the innermost first
    modules: tuple[weakref.ref[torch.nn.Module], ...]  # likewise

    def site(self) -> CallSite:
        """The innermost line is always shown, and of the others the user's own come first."""
        lines = [line for line in self.lines if is_users_file(line[0])]
        shown = lines[:1] + [line for line in lines[1:] if not is_installed(line[0])]
        if len(shown) > _MOST_LINES:
            del shown[_MOST_LINES - 2 : -2]
        return CallSite(self._module(), tuple(f"{file}:{line}" for file, line in shown))

    def _module(self) -> str:
        modules = [module for held in self.modules if (module := held()) is not None]
        for outer in reversed(modules):
            for path, module in outer.named_modules():
                if module is modules[0]:
                    kind = type(module).__name__
                    return f"{path} ({kind})" if path else kind
        return ""


def callers_here() -> tuple[Callers, FrameType | None]:
    """Also the innermost frame of an autograd Function's `forward` or `backward`, if any."""
    lines, modules, function_frame = [], [], None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code is _MODULE_CALL:
            modules.append(weakref.ref(frame.f_locals["self"]))
        elif is_users_file(code.co_filename):
            lines.append((code.co_filename, frame.f_lineno))
            is_a_pass = code.co_name in ("forward", "backward") and code.co_argcount > 0
            if function_frame is None and is_a_pass and code.co_varnames[0] == "ctx":
                function_frame = frame
        frame = frame.f_back
    return Callers(tuple(lines), tuple(modules)), function_frame


class ForwardCallers:
    """No module is on the stack in a backward pass, so the forward call's callers are kept."""

    def __init__(self) -> None:
        self._by_context: weakref.WeakKeyDictionary[Any, Callers] = weakref.WeakKeyDictionary()

    def note(self) -> None:
        """Call this at each launch."""
        callers, frame = callers_here()
        if frame is not None and frame.f_code.co_name == "forward":
            if isinstance(context := frame.f_locals.get("ctx"), torch._C._FunctionBase):
                self._by_context[context] = callers

    def site(self) -> CallSite:
        """In a backward pass, the launch's own line is followed by those of the forward call."""
        callers, frame = callers_here()
        if frame is not None and frame.f_code.co_name == "backward":
            context = frame.f_locals.get("ctx")
            if isinstance(context, torch._C._FunctionBase) and context in self._by_context:
                forward = self._by_context[context]
                return Callers(callers.lines[:1] + forward.lines[1:], forward.modules).site()
        return callers.site()
