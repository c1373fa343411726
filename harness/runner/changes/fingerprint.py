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
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, Final

import numpy as np
import torch
from triton.runtime import JITFunction

from kernelgauge.dispatch.operators import custom_definition, is_operator
from kernelgauge.generate.copies import raw_bytes
from kernelgauge.model.op import Op, without_addresses
from kernelgauge.runner.changes.references import closure_of, references
from kernelgauge.runner.process.checkout import Checkout, is_harness

_MOST_OBJECTS: Final = 300_000
_PLACES: Final = ("file", "line", "module")  # the fields of an op that say where it is declared
_OF_THE_IMPORT: Final = {
    *("__name__", "__module__", "__file__", "__path__", "__cached__", "__spec__", "__loader__"),
    *("__package__", "__builtins__", "__doc__", "__firstlineno__", "_abc_impl"),
}
# Through these a function can reach code that it does not name.
_DYNAMIC: Final = (eval, exec, globals, __import__, importlib.import_module, sys.modules)
_LOADERS: Final = (importlib.util.spec_from_file_location, runpy.run_path, runpy.run_module)


class InDoubt(Exception):
    """What the op can reach is not known. Its text says why, as a clause."""


class Fingerprints:
    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout
        self.is_ours = cache(self._is_ours)

    def _is_ours(self, file: str | None, module: str) -> bool:
        """Whether the change could be in it, or could be called from it by name."""
        if not file or file.startswith("<frozen") or is_harness(module):
            return False
        path = Path(file)
        installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        if installed or path.is_relative_to(sysconfig.get_path("stdlib")):
            return self._checkout.repository.origin_of(file, module) is not None
        return True

    def owns(self, module: ModuleType) -> bool:
        names = vars(module)
        file = names.get("__file__") or next(iter(names.get("__path__") or ()), None)
        return self.is_ours(file, str(names.get("__name__")))

    def _would_own(self, name: str) -> bool:
        top = ".".join(name.split(".")[: 2 if name.startswith("kernelgauge.") else 1])
        spec = None if top in sys.modules else importlib.util.find_spec(top)
        if spec is None:
            return top in sys.modules and self.owns(sys.modules[top])
        return self.is_ours(
            spec.origin or next(iter(spec.submodule_search_locations or ()), None), top
        )

    def of(self, roots: Iterable[Any]) -> str:
        digest, waiting = hashlib.sha256(), list(roots)
        seen: dict[int, tuple[int, Any]] = {}  # holds the objects, so that no id is used again
        here, there = str(self._checkout.repository.root), str(self._checkout.folder)
        while waiting:
            value = waiting.pop()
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

    def _parts(self, value: Any) -> Iterator[Any]:
        if any(value is one for one in (*_DYNAMIC, *_LOADERS)):
            raise InDoubt(f"it finds code through {getattr(value, '__name__', 'sys.modules')}")
        if is_operator(value):
            if (definition := custom_definition(value)) is None:
                raise InDoubt(f"it calls {value}, which is registered with torch.library")
            yield definition
            return
        if type(value) in (tuple, list):
            yield from value
            return
        match value:
            case Op():
                fields = (one.name for one in dataclasses.fields(value))
                yield from (getattr(value, name) for name in fields if name not in _PLACES)
            case ModuleType():
                yield _defined_in(value) if self.owns(value) else value.__name__
            case type():
                home = sys.modules.get(value.__module__)
                yield value.__qualname__
                if home is None or self.owns(home):
                    yield from (_defined_in(value), value.__bases__, type(value))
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
                yield sorted(value, key=lambda one: without_addresses(repr(one)))
            case dict() if "__builtins__" in value:  # a module's globals, kept by some wrapper
                yield sys.modules.get(str(value.get("__name__")))
            case dict():
                yield from value.items()
                yield from [getattr(value, "default_factory", None), type(value)]
            case BuiltinFunctionType():
                yield from (value.__qualname__, value.__self__)
            case _:
                getattr(value, "__dict__", None)  # gives the attributes their names, for `gc`
                held = [one for one in gc.get_referents(value) if one is not type(value)]
                yield from (type(value), held)
                if not held or isinstance(value, str | int | float):
                    yield without_addresses(repr(value))

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        if self.is_ours(function.__code__.co_filename, str(function.__globals__.get("__name__"))):
            yield function.__code__
            yield from references(function, self._would_own)
        else:  # another library's wrapper may hold a function of ours
            held = closure_of(function).values()
            yield from (function.__code__.co_filename, function.__code__.co_qualname)
            yield from (one for one in held if not any(one is other for other in _DYNAMIC))


def _defined_in(owner: Any) -> list[tuple[str, Any]]:
    return sorted(item for item in vars(owner).items() if item[0] not in _OF_THE_IMPORT)
