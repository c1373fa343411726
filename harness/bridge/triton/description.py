"""Describe, for a cache key, everything that a kernel's IR can depend on.

Triton's own key takes a constant by its repr, and leaves out globals that are dtypes or attributes
of a module. With a stale entry, an old version of the kernel would be checked. So only plain data,
Triton's own objects and `@triton.jit` code are described. Anything else, such as an instance of a
user's class or a plain function, can run any Python while the kernel compiles, and has no key.
"""

import ast
import builtins
import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Final, NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton.runtime.jit import BoundConstexprFunction, JITCallable

_PLAIN: Final = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype)
_FIXED_LIBRARIES: Final = ("triton", "math")
# These builtins reach nothing but their arguments.
_PURE: Final = frozenset(
    {
        *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "float", "int", "len"),
        *("list", "max", "min", "pow", "print", "range", "reversed", "round", "slice", "sorted"),
        *("str", "sum", "tuple", "zip", "isinstance", "getattr", "hasattr"),
        *("AssertionError", "NotImplementedError", "RuntimeError", "TypeError", "ValueError"),
    }
)
_IN_EVERY_RECORD: Final = {
    *vars(NamedTuple("Empty", [])),
    "__orig_bases__",
    "__firstlineno__",
    "__static_attributes__",
}
_ABSENT: Final = object()


class _Undescribable(Exception):
    pass


@dataclass
class Description:
    code: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # which the IR's locations name


def describe(source: Any) -> Description | None:
    """The description of an `ASTSource`, or None if no text can stand for it."""
    writer = _Writer()
    try:
        writer.add([source.fn, source.constants])
    except (_Undescribable, RecursionError):
        return None
    writer.description.code.append(repr(source.signature))
    return writer.description


class _Writer:
    def __init__(self) -> None:
        self.description = Description()
        self._write = self.description.code.append
        self._functions: dict[int, int] = {}  # by id, the order in which they were met

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN or (isinstance(value, np.number) and kind.__module__ == "numpy"):
            self._write(repr(value))
        elif kind in (tuple, list):
            self._write(f"{kind.__name__} of {len(value)}")
            for item in value:
                self.add(item)
        elif kind is dict:
            self._write("dict")
            self.add(list(value.items()))
        elif kind is tl.constexpr:
            self._write("constexpr")
            self.add(value.value)
        elif isinstance(value, JITCallable) and not isinstance(value, BoundConstexprFunction):
            self._add_function(value)
        elif _is_bare_record(kind):
            self.add([kind, tuple(value)])
        elif _is_bare_record(value):
            self.add([value.__qualname__, value._fields, value._field_defaults])
        elif _is_fixed(value):
            self._add_fixed(value)
        else:
            raise _Undescribable

    def _add_fixed(self, value: Any) -> None:
        if isinstance(value, ModuleType):
            self._write(value.__name__)
        elif isinstance(value, type | FunctionType | BuiltinFunctionType):
            self._write(f"{value.__module__}.{value.__qualname__}")
        elif isinstance(value, enum.Enum) or hasattr(type(value), "__members__"):
            self._write(repr(value))
        elif isinstance(value, tl.dtype):
            self.add([type(value), vars(value)])
        elif isinstance(value, tl.tuple):
            self.add([type(value), list(value.values), value.type.fields])
        else:
            raise _Undescribable

    def _add_function(self, function: Any) -> None:
        if id(function) in self._functions:
            self._write(f"function {self._functions[id(function)]}")
            return
        self._functions[id(function)] = len(self._functions)
        self._write(f"{function.cache_key} {getattr(function, 'noinline', None)}")
        if _is_fixed(function):
            return
        self._write(f"{function.__module__}.{function.__qualname__} {function.raw_src}")
        self.description.files.append(function.fn.__code__.co_filename)
        self.add([function.fn.__defaults__, function.fn.__kwdefaults__])
        scope, (chains, assigned) = function.get_capture_scope(), _names_in(function.src)
        for name, *attributes in chains:
            if name not in scope:
                if name not in _PURE and name not in assigned and hasattr(builtins, name):
                    raise _Undescribable
            # Triton refuses a global that is a plain function, so this name can only be the local.
            elif not (name in assigned and isinstance(scope[name], FunctionType)):
                self._write(".".join([name, *attributes]))
                self._add_attribute(scope[name], attributes)

    def _add_attribute(self, value: Any, attributes: list[str]) -> None:
        """Only what is read from a module or a class counts, not all that it holds."""
        for attribute in attributes:
            if not isinstance(value, ModuleType | type):
                break
            value = getattr(value, attribute, _ABSENT)
        if value is _ABSENT:
            self._write("absent")
        else:
            self.add(value)


def _is_bare_record(kind: Any) -> bool:
    """Whether it is a class of named tuples that has nothing but its fields."""
    if not (isinstance(kind, type) and kind.__bases__ == (tuple,) and hasattr(kind, "_fields")):
        return False
    return vars(kind).keys() <= {*kind._fields, *_IN_EVERY_RECORD}


def _is_fixed(value: Any) -> bool:
    """Whether it comes with Triton or Python, whose versions the caches' keys cover."""
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(name).partition(".")[0] in _FIXED_LIBRARIES


@lru_cache(1024)
def _names_in(text: str) -> tuple[list[tuple[str, ...]], set[str]]:
    """A function's dotted names that may be globals, and the names that it assigns to."""
    [function] = ast.parse(text).body
    assert isinstance(function, ast.FunctionDef)
    arguments = function.args
    parameters = {node.arg for node in ast.walk(arguments) if isinstance(node, ast.arg)}
    chains, assigned = set(), set()
    for statement in function.body:
        chains |= {chain for chain in _chains(statement) if chain[0] not in parameters}
    for default in filter(None, [*arguments.defaults, *arguments.kw_defaults]):
        chains |= set(_chains(default))
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            assigned.add(node.id)
    return sorted(chains), assigned


def _chains(node: ast.AST) -> Iterator[tuple[str, ...]]:
    if isinstance(node, ast.Import | ast.ImportFrom):  # a constexpr function may have one
        raise _Undescribable
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield (node.id, *attributes)
    for child in ast.iter_child_nodes(node):
        yield from _chains(child)
