"""The objects that a function's code names: its globals, its closure and its own imports."""

import builtins
import contextlib
import dis
import importlib
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, Final

_ATTRIBUTES: Final = ("LOAD_ATTR", "LOAD_METHOD")


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def closure_of(function: FunctionType) -> dict[str, Any]:
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            closure[name] = cell.cell_contents
    return closure


def attribute_of(value: Any, names: Sequence[str]) -> Any:
    """Follow attributes through modules, so that `lib.norm` does not count as all of `lib`."""
    for name in names:
        if not isinstance(value, ModuleType):
            break
        value = getattr(value, name, None)
    return value


def _imported(
    function: FunctionType, name: str, level: int, names: Any, is_ours: Callable[[str], bool]
) -> Iterator[Any]:
    try:
        full = importlib.util.resolve_name(
            "." * level + name, function.__globals__.get("__package__")
        )
        if not is_ours(full):
            yield full
            return
        module = builtins.__import__(full, fromlist=names or ["__name__"])
    except ImportError as error:  # an optional dependency
        yield f"{name}: {type(error).__name__}"
        return
    yield from [getattr(module, attribute, None) for attribute in names] if names else [module]


def references(function: FunctionType, is_ours: Callable[[str], bool]) -> Iterator[Any]:
    """`is_ours` says which modules, by name, are worth importing."""
    closure, scope = closure_of(function), vars(builtins) | function.__globals__
    for code in code_objects(function.__code__):
        steps = [
            instruction
            for instruction in dis.get_instructions(code)
            if instruction.opname != "EXTENDED_ARG"
        ]
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, names = steps[at - 2].argval, steps[at - 1].argval
                yield from _imported(function, step.argval, level, names, is_ours)
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") or step.opname.endswith("_DEREF"):
                chain = itertools.takewhile(
                    lambda instruction: instruction.opname in _ATTRIBUTES, steps[at + 1 :]
                )
                value = (closure if step.opname.endswith("_DEREF") else scope).get(step.argval)
                yield attribute_of(value, [instruction.argval for instruction in chain])
