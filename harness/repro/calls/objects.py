"""Functions, modules and other objects as JSON. Code is stored by name, and never as code.

An object that the plain codec cannot hold gets an entry in a table.
"""

import argparse
import collections
import contextlib
import dis
import functools
import os
import sys
from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Final

import numpy as np
import torch
from torch._library.custom_ops import OPDEFS
from triton import JITFunction

from kernelgauge.model.places import Owner, owner_of
from kernelgauge.repro.calls import names
from kernelgauge.repro.codec import Encoder, label_of
from kernelgauge.workers.sources import is_installed

Entry = dict[str, Any]

# Each of these is rebuilt by calling its type with the stored arguments.
CONTAINERS: Final[Mapping[str, type]] = {
    "set": set,
    "frozenset": frozenset,
    "bytes": bytes,
    "complex": complex,
    "slice": slice,
    "range": range,
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
}
_PLAIN_CLASSES: Final = (SimpleNamespace, argparse.Namespace)
_DEFINED_IN_PYTHON: Final = 1 << 9  # the flag Py_TPFLAGS_HEAPTYPE
JIT_OPTIONS: Final = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_MOST_OBJECTS: Final = 20_000
_DEEPEST: Final = 40  # objects inside objects
# An object of these leads to all of a process's state, such as its environment.
_NEVER_OPENED: Final = (
    "_pytest",
    "pluggy",
    "hypothesis",
    "triton.runtime",
    "torch._",
    "torch.dist",
)


def codes_named(code: CodeType, qualname: str) -> list[CodeType]:
    """The functions of that name anywhere inside `code`, in the order of the source."""
    found = [code] if code.co_qualname == qualname else []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found += codes_named(constant, qualname)
    return found


def compiled(file: str | Path) -> CodeType:
    return compile(Path(file).read_bytes(), str(file), "exec", dont_inherit=True)


def _start_of(code: CodeType) -> tuple[int, list[tuple[int, int | None]]]:
    """Tells two lambdas on one line apart."""
    if code.co_name != "<lambda>":  # pytest rewrites the bodies of functions, but never a lambda's.
        return code.co_firstlineno, []
    spans = {(start, end) for _, _, start, end in code.co_positions() if start}
    return code.co_firstlineno, sorted(spans)[:1]


def _arguments_of(value: Any) -> list[Any]:
    if isinstance(value, complex):
        return [value.real, value.imag]
    if isinstance(value, slice | range):
        return [value.start, value.stop, value.step]
    return [list(value.items() if isinstance(value, dict) else value)]


class ObjectEncoder(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self.objects: list[Entry] = []
        self.lost: list[str] = []  # the labels of the values that could not be stored
        self.script_names: set[str] = set()  # the globals of `__main__` that the entries use
        self._index_of: dict[int, int] = {}
        self._alive: list[Any] = []  # An id is unique only while its object lives.
        self._depth = 0
        self._codes = functools.cache(compiled)

    def other(self, value: Any) -> Any:
        value = names.without_our_wrappers(value)
        if id(value) not in self._index_of:
            index = self._index_of[id(value)] = len(self.objects)
            self._alive.append(value)
            self.objects.append({})
            self._depth += 1
            is_in_reach = index < _MOST_OBJECTS and self._depth < _DEEPEST
            entry = self._entry(value) if is_in_reach else None
            self._depth -= 1
            if entry is None:
                entry = {"lost": label_of(value)}
                self.lost.append(entry["lost"])
            self.objects[index] = entry
        label = getattr(value, "__qualname__", None) if callable(value) else None
        label = label if isinstance(label, str) else type(value).__name__
        return {"opaque": label, "contents": {}, "object": self._index_of[id(value)]}

    def _entry(self, value: Any) -> Entry | None:
        kind = type(value)
        for key, container in CONTAINERS.items():
            if kind is container:
                return {"container": key, "arguments": self(_arguments_of(value))}
        if kind is torch.Generator and value.device.type == "cpu":
            return {"generator": self(value.get_state())}
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value)
        if isinstance(value, Enum):
            return {"attribute": value.name, "of": self(kind)}
        if isinstance(value, MethodType):
            return self._method(value)
        if kind is functools.partial:
            return {"partial": self([value.func, value.args, value.keywords])}
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return self._operator(str(value).split("."))
        if isinstance(value, ModuleType) and names.can_be_imported(value):
            return self._named(names.GlobalName(value, ()))
        if callable(value) and (name := names.own_name(value)):
            return self._named(name)
        if not callable(value) or isinstance(value, torch.nn.Module) or is_dataclass(value):
            if entry := self._instance(value):
                return entry
        if name := names.assigned_name(value):
            return self._named(name)
        if isinstance(value, FunctionType):
            return self._function(value)
        if type(value) is JITFunction and (inner := self._function(value.fn)):
            options = {name: getattr(value, name) for name in JIT_OPTIONS}
            return {"jit": inner, "options": self(options)}
        if isinstance(owner := _extension_of(value), ModuleType):
            return {"attribute": value.__name__, "of": self(owner)}
        return self._instance(value) if callable(value) else None

    def _operator(self, path: list[str]) -> Entry | None:
        """An operator of `torch.ops` is there only once its definition has been imported."""
        namespace = path[0]
        source = OPDEFS.get(f"{namespace}::{path[1]}") or sys.modules.get(namespace)
        if source is None and namespace != "aten":
            return None
        return {"operator": path, "defined_by": self(source)}

    def _array(self, value: Any) -> Entry | None:
        with contextlib.suppress(TypeError):  # Torch has no such dtype.
            tensor = torch.from_numpy(np.array(value, order="C"))
            return {"array": self(tensor), "is_scalar": isinstance(value, np.generic)}
        return None

    def _method(self, value: MethodType) -> Entry:
        owner, name = value.__self__, value.__name__
        if (
            isinstance(owner, type)
            and names.without_our_wrappers(getattr(owner, name, None)) == value
        ):
            return {"attribute": name, "of": self(owner)}
        return {"method": self(value.__func__), "of": self(owner)}

    def _place(self, module: ModuleType) -> Entry:
        file, is_ours = names.file_of(module), module.__name__.startswith("kernelgauge.")
        if file is None or is_ours or is_installed(file):
            return {"module": module.__name__, "is_installed": True}
        return {
            "module": module.__name__,
            "file": str(Path(file).absolute()),
            "relative_file": os.path.relpath(file),
            "is_installed": False,
        }

    def _named(self, name: names.GlobalName) -> Entry:
        if name.module.__name__ == "__main__":
            self.script_names.update(name.path[:1])
        return {"named": list(name.path), **self._place(name.module)}

    def _function(self, function: FunctionType) -> Entry | None:
        """A lambda or an inner function: its place in its file, and what it closes on."""
        code, module = function.__code__, sys.modules.get(function.__globals__.get("__name__", ""))
        file = module and names.file_of(module)
        if not (module and file and owner_of(code.co_filename) is Owner.USER):
            return None
        try:
            starts = [_start_of(each) for each in codes_named(self._codes(file), code.co_qualname)]
            closure = [cell.cell_contents for cell in function.__closure__ or ()]
        except (OSError, SyntaxError, ValueError):  # The file has gone, or a cell is still empty.
            return None
        if starts.count(_start_of(code)) != 1 or vars(module) is not function.__globals__:
            return None
        if module.__name__ == "__main__":
            self.script_names.update(_global_names(code))
        return {
            "function": code.co_qualname,
            "index": starts.index(_start_of(code)),
            "count": len(starts),
            "closure": self(dict(zip(code.co_freevars, closure, strict=True))),
            "defaults": self([function.__defaults__, function.__kwdefaults__]),
            **self._place(module),
        }

    def _instance(self, value: Any) -> Entry | None:
        """An object whose class has a name, and whose state is all in its attributes and items."""
        kind = type(value)
        name = names.own_name(kind)
        if name is None or names.is_internal(kind.__module__) or isinstance(value, type):
            return None
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return {"named_tuple": self(kind), "items": self(list(value))}
        is_pythons = kind.__module__.partition(".")[0] in sys.stdlib_module_names
        if kind.__module__.startswith(_NEVER_OPENED) or (is_pythons and kind not in _PLAIN_CLASSES):
            return None
        simple = (object, SimpleNamespace, dict, collections.OrderedDict)
        if not all(base.__flags__ & _DEFINED_IN_PYTHON or base in simple for base in kind.__mro__):
            return None
        state = object.__getstate__(value)
        own, slots = state if isinstance(state, tuple) else (state, None)
        attributes = {**(own or {}), **(slots or {})}
        if isinstance(value, torch.nn.Module):
            attributes = _beyond_a_new_module(attributes)
        items = list(value.items()) if isinstance(value, dict) else []
        return {"instance": self(kind), "attributes": self(attributes), "items": self(items)}


def _beyond_a_new_module(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out torch's empty tables of hooks, which differ from one version to the next."""
    blank = vars(torch.nn.Module())
    return {
        name: value
        for name, value in attributes.items()
        if name not in blank or name == "training" or value
    }


def _extension_of(function: Any) -> ModuleType | None:
    """The module of a function in C++, if a global of the user's holds that module."""
    module_name, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    if module and getattr(module, name, None) is function and names.assigned_name(module):
        return module
    return None


def _global_names(code: CodeType) -> set[str]:
    """The globals that a function and the functions inside it read."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    found = {step.argval for step in dis.get_instructions(code) if step.opname in loads}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found |= _global_names(constant)
    return found
