"""A digest of all that an op can run or read, taken from the live objects.

So it follows what names are bound to, whatever the package imports and however the op was put
together. Files' names, line numbers and comments are no part of it. Other libraries count by name.
"""

import ast
import dataclasses
import gc
import hashlib
import importlib
import importlib.util
import runpy
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, Final

import numpy as np
import torch
from triton.runtime import JITFunction

from kernelgauge.bridge.torch.dispatch.operators import custom_definition, is_operator
from kernelgauge.generate.copies import raw_bytes
from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import Op, without_addresses
from kernelgauge.tools.changed.ownership import Ownership
from kernelgauge.tools.changed.references import closure_of, references

_MOST_OBJECTS: Final = 300_000
_PLACES: Final = ("file", "line", "module")  # the fields of an op that say where it is declared
_CUDA_FRONT_END: Final = "kernelgauge.bridge.cuda."  # Extensions' functions hold its state.
_OF_THE_IMPORT: Final = {
    *("__name__", "__module__", "__file__", "__path__", "__cached__", "__spec__", "__loader__"),
    *("__package__", "__builtins__", "__doc__", "__firstlineno__", "_abc_impl"),
}
# Through these a function can reach code that it does not name.
_DYNAMIC: Final = (eval, exec, globals, __import__, importlib.import_module, sys.modules)
_LOADERS: Final = (importlib.util.spec_from_file_location, runpy.run_path, runpy.run_module)


class InDoubt(UsageError):
    """What the op can reach is not known. Its text says why, as a clause."""


class Fingerprints:
    def __init__(self, owner: Ownership) -> None:
        self._owner = owner
        self.words: set[str] = set()  # the last digest's texts, split as if they were paths

    def of(self, roots: Iterable[Any]) -> str:
        digest, waiting, self.words = hashlib.sha256(), list(roots), set()
        seen: dict[int, tuple[int, Any]] = {}  # holds the objects, so that no id is used again
        checkout = self._owner.checkout
        here, there = str(checkout.repository.root), str(checkout.folder)
        while waiting or (waiting := self._subclasses(seen)):
            value = waiting.pop()
            if type(value) is str:
                self.words.update(value.removeprefix(there).removeprefix(here).split("/"))
            if isinstance(value, bytes):
                digest.update(b"%d:" % len(value) + value)
            elif type(value) in (str, int, float, bool, complex) or value is None:
                digest.update(ascii(value).replace(there, here).encode() + b";")
            elif id(value) in seen:
                digest.update(b"#%d;" % seen[id(value)][0])
            elif len(seen) == _MOST_OBJECTS:
                raise InDoubt("it holds too many objects to compare")
            else:
                if not isinstance(value, tuple | frozenset):  # the compiler shares equal ones
                    seen[id(value)] = len(seen), value
                parts = list(self._parts(value))
                waiting += [*parts, len(parts), type(value).__name__]
        return digest.hexdigest()

    def _subclasses(self, seen: dict[int, tuple[int, Any]]) -> list[Any]:
        """Code that asks for a class's subclasses reaches them without naming them."""
        if "__subclasses__" not in self.words:
            return []
        classes = [value for _, value in seen.values() if issubclass(type(value), type)]
        return [
            subclass
            for base in filter(self._owner.owns_class, classes)
            for subclass in type.__subclasses__(base)
            if id(subclass) not in seen
        ]

    def _patches(self, foreign: type) -> Iterator[Any]:
        """The project's functions that have been put onto another library's class."""
        for base in foreign.__mro__:
            for name, value in vars(base).items():
                function = value.fget if type(value) is property else value
                if type(value) in (staticmethod, classmethod):
                    function = value.__func__
                if type(function) is FunctionType and self._owner.owns_function(function):
                    yield name, value

    def _parts(self, value: Any) -> Iterator[Any]:
        if any(value is function for function in (*_DYNAMIC, *_LOADERS)):
            raise InDoubt(f"it finds code through {getattr(value, '__name__', 'sys.modules')}")
        if is_operator(value):
            if (definition := custom_definition(value)) is None:
                raise InDoubt(f"it calls {value}, which is registered with torch.library")
            yield definition
            return
        if type(value) in (tuple, list):
            yield from value
            return
        if str(type(value).__module__).startswith(_CUDA_FRONT_END):
            return
        match value:
            case Op():
                fields = (field.name for field in dataclasses.fields(value))
                yield from (getattr(value, name) for name in fields if name not in _PLACES)
            case ModuleType():
                yield _defined_in(value) if self._owner.owns(value) else value.__name__
            case type():
                yield value.__qualname__
                if self._owner.owns_class(value):
                    yield from (_defined_in(value), value.__bases__, type(value))
                else:
                    yield from self._patches(value)
            case FunctionType():
                yield from self._of_function(value)
            case CodeType():
                yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
                yield from (value.co_flags, value.co_argcount, value.co_kwonlyargcount)
                yield getattr(value, "co_exceptiontable", b"")
            case JITFunction():  # its annotations count, and Triton reads those as text
                yield from (value.fn, ast.dump(value.parse()), value.debug, value.noinline)
                yield from (value.do_not_specialize, value.do_not_specialize_on_alignment)
                yield value.pre_run_hooks
            case torch.Tensor():
                yield f"{value.dtype} {value.shape} {value.stride()} {value.requires_grad}"
                yield b"" if value.is_meta else raw_bytes(value).cpu().numpy().tobytes()
            case np.ndarray():
                yield from (repr(value.dtype), value.shape)
                yield value.tolist() if value.dtype == object else value.tobytes()
            case PurePath():
                yield str(value)
            case set() | frozenset():
                yield sorted(value, key=lambda item: without_addresses(repr(item)))
            case dict() if "__builtins__" in value:  # a module's globals, kept by some wrapper
                yield sys.modules.get(str(value.get("__name__")))
            case dict():
                yield from value.items()
                yield from [getattr(value, "default_factory", None), type(value)]
            case BuiltinFunctionType():
                yield from (value.__qualname__, value.__self__)
            case _:
                getattr(value, "__dict__", None)  # gives the attributes their names, for `gc`
                held = [
                    referent for referent in gc.get_referents(value) if referent is not type(value)
                ]
                yield from (type(value), held)
                if not held or isinstance(value, str | int | float):
                    yield without_addresses(repr(value))

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        yield from (function.__defaults__, function.__kwdefaults__)
        for name, value in vars(function).items():
            if type(value) is not int or value != id(function):  # Dynamo's wrappers keep their id
                yield name, value
        if self._owner.owns_function(function):
            file, module = function.__code__.co_filename, str(function.__globals__.get("__name__"))
            if path := self._owner.unknown_to_git(file, module):
                raise InDoubt(f"it runs {path}, which git does not track")
            yield function.__code__
            yield from references(function, self._owner.would_own)
        else:  # another library's wrapper may hold a function of ours
            held = closure_of(function).values()
            yield from (function.__code__.co_filename, function.__code__.co_qualname)
            yield from (
                referent for referent in held if not any(referent is other for other in _DYNAMIC)
            )


def _defined_in(owner: Any) -> list[tuple[str, Any]]:
    return sorted(item for item in vars(owner).items() if item[0] not in _OF_THE_IMPORT)
