"""See through a `kernel` that only passes its inputs on, as in `lambda x, w: Norm.apply(x, w)`.

A program never calls such an adapter, so the function behind it is watched.
"""

import inspect
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, Final

from kernelgauge.model.errors import Unsupported
from kernelgauge.model.op import Op
from kernelgauge.workers.command.functions import by_name, is_apply, signature_of

_CONSTANTS: Final = (bool, int, float, str, type(None))


@dataclass(frozen=True, eq=False)
class _OpInput:
    name: str

    def __bool__(self) -> bool:
        raise TypeError("an adapter that branches on an input does more than pass it on")

    def __eq__(self, other: object) -> bool:
        return bool(self)


@dataclass(frozen=True)
class Adapter:
    callee: Any
    args: tuple[Any, ...]  # each an `_OpInput` or a constant
    kwargs: dict[str, Any]

    def inputs_of(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], callee: Any
    ) -> dict[str, Any]:
        """The op's inputs for a real call. Raises Unsupported if the op makes no such call."""
        signature = signature_of(callee)
        parameters = signature.parameters.values() if signature else ()
        defaults = {
            each.name: each.default for each in parameters if each.default is not each.empty
        }
        real = defaults | by_name(signature, args, kwargs)
        declared = defaults | by_name(signature, self.args, self.kwargs)
        inputs = {}
        for name in declared | real:
            given, slot = real.get(name), declared.get(name)
            if isinstance(slot, _OpInput):
                inputs[slot.name] = given
            elif given is not slot and not (isinstance(given, _CONSTANTS) and given == slot):
                raise Unsupported(f"its `{name}` is not what the declaration's `kernel` passes")
        return inputs


class _Global:
    """Stands for a function, a class or a module that the adapter names, and calls nothing."""

    def __init__(self, value: Any) -> None:
        self.__value = value

    def __getattr__(self, name: str) -> "_Global":
        return _Global(getattr(self.__value, name))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Adapter:
        return Adapter(self.__value, args, kwargs)


def _home_of(function: Any) -> str | None:
    return getattr(function.__self__ if is_apply(function) else function, "__module__", None)


def adapter_of(op: Op) -> Adapter | None:
    """None unless the kernel is the declaration's own, and returns one call of another module's.

    That call's arguments must be the kernel's parameters and constants.
    """
    kernel = op.kernel
    if not isinstance(kernel, FunctionType) or kernel.__module__ != op.module:
        return None
    namespace = {
        name: _Global(value) if callable(value) or isinstance(value, ModuleType) else value
        for name, value in kernel.__globals__.items()
        if name in kernel.__code__.co_names
    }
    names = inspect.signature(kernel).parameters
    try:
        made = FunctionType(kernel.__code__, namespace)(**{name: _OpInput(name) for name in names})
    except Exception:
        return None
    if not isinstance(made, Adapter) or _home_of(made.callee) == op.module:
        return None
    slots = [*made.args, *made.kwargs.values()]
    passed = {slot.name for slot in slots if isinstance(slot, _OpInput)}
    is_plain = all(isinstance(slot, (_OpInput, *_CONSTANTS)) for slot in slots)
    return made if is_plain and passed == set(names) else None
