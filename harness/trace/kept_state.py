"""Undo what the judge's repeats do to the state that a kernel's function keeps between calls.

A function may count its calls for a random offset, or keep a running maximum for an fp8 scale. Its
state is whatever its code can name: globals, closures, defaults, and the attributes of the objects
and classes among them. Nothing else is touched, since the run's other threads go on meanwhile.
"""

import contextlib
import functools
import itertools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Final

import numpy as np
import torch

from kernelgauge.bridge.memory import storage_of
from kernelgauge.bridge.modes.snapshots import unobserved
from kernelgauge.generate.copies import same_bits
from kernelgauge.model.places import is_users_file
from kernelgauge.repro.calls.names import without_our_wrappers

_ABSENT: Final = object()
# Counters and statistics are small. What is larger is a table, a workspace or a weight.
_MOST_BYTES_OF_A_TENSOR: Final = 1 << 20
_MOST_OBJECTS: Final = 5000


def _names_in(code: CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
    return names


def _is_users(module: ModuleType | None) -> bool:
    file = vars(module).get("__file__") if module else None
    return isinstance(file, str) and is_users_file(file)


def _put_attribute(kind: type, name: str, value: Any) -> None:
    if vars(kind).get(name, _ABSENT) is not value:
        setattr(kind, name, value)


def _contents_of(container: Any) -> list[Any]:
    """The keys and values of a dict come in turn."""
    return list(itertools.chain(*container.items()) if isinstance(container, dict) else container)


def _put_contents(container: Any, contents: list[Any]) -> None:
    now = _contents_of(container)
    if len(now) == len(contents) and all(a is b for a, b in zip(now, contents, strict=True)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _put_values(tensor: torch.Tensor, values: torch.Tensor, version: int | None) -> None:
    """The run's graph may have saved the tensor, and would refuse a later version of it."""
    with unobserved():
        if tensor.shape == values.shape and not same_bits(tensor, values):
            tensor.data.copy_(values)
    if version is not None:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


class _KeptState:
    """Walks outwards from a function, and notes how to put back each thing that it meets."""

    def __init__(self, function: Any) -> None:
        self.undo: list[Callable[[], Any]] = []
        self._waiting = deque([function])
        seen: dict[int, Any] = {}
        while self._waiting and len(seen) < _MOST_OBJECTS:
            value = without_our_wrappers(self._waiting.popleft())
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(value)

    def _later(self, function: Callable[..., Any], *args: Any) -> None:
        self.undo.append(functools.partial(function, *args))

    def _visit(self, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._waiting += [value.__func__, value.__self__]
        elif isinstance(value, staticmethod | classmethod):
            self._waiting.append(value.__func__)
        elif isinstance(value, functools.partial):
            self._waiting += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, tuple):
            self._waiting += value
        elif isinstance(value, dict | list | set | deque) and value is not sys.modules:
            contents = _contents_of(value)
            self._later(_put_contents, value, contents)
            self._waiting += contents
        elif isinstance(value, torch.Tensor):
            self._visit_tensor(value)
        elif isinstance(value, torch.Generator):
            self._later(value.set_state, value.get_state())
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._later(value.setstate, value.getstate())
        elif isinstance(value, np.random.Generator):
            self._later(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif isinstance(value, type):
            self._visit_class(value)
        elif not isinstance(value, ModuleType):
            self._visit_object(value)

    def _visit_function(self, function: FunctionType) -> None:
        is_users = is_users_file(function.__code__.co_filename)
        # A library's decorator, such as `torch.no_grad`, holds the user's function in its closure.
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                if is_users:
                    self._later(setattr, cell, "cell_contents", cell.cell_contents)
                if is_users or callable(cell.cell_contents):
                    self._waiting.append(cell.cell_contents)
        if not is_users:
            return
        self._waiting += [vars(function), function.__defaults__, function.__kwdefaults__]
        names, namespaces = _names_in(function.__code__), [function.__globals__]
        for namespace in namespaces:  # It grows, for a name such as `package.state.calls`.
            for name in names & namespace.keys():
                value = namespace[name]
                if not isinstance(value, ModuleType):
                    self._later(namespace.__setitem__, name, value)
                    self._waiting.append(value)
                elif _is_users(value) and all(vars(value) is not known for known in namespaces):
                    namespaces.append(vars(value))

    def _visit_tensor(self, tensor: torch.Tensor) -> None:
        if storage_of(tensor) is None or tensor.is_meta or tensor.nbytes > _MOST_BYTES_OF_A_TENSOR:
            return
        with unobserved():
            values = tensor.detach().clone()
        self._later(_put_values, tensor, values, None if tensor.is_inference() else tensor._version)

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if _is_users(sys.modules.get(base.__module__)):
                for name, value in vars(base).items():
                    self._later(_put_attribute, base, name, value)
                    self._waiting.append(value)

    def _visit_object(self, value: Any) -> None:
        is_users = _is_users(sys.modules.get(type(value).__module__))
        if (is_users and hasattr(value, "__dict__")) or isinstance(value, SimpleNamespace):
            self._waiting += [vars(value), type(value)]


@contextlib.contextmanager
def kept_state_restored(function: Any) -> Iterator[None]:
    state = _KeptState(function)
    try:
        yield
    finally:
        for undo in state.undo:
            undo()
