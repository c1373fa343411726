"""Reversible replacement of attributes, and attributes that depend on who reads them."""

import contextlib
import importlib
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, Protocol

import torch

from kernelgauge.bridge.torch.dispatch.tracing import untraced
from kernelgauge.bridge.torch.fake_cuda.callers import Role, caller_role

Patch = tuple[Any, str, Any]  # owner, attribute, replacement

_ABSENT = object()
_overridden: set[ModuleType] = set()


class Switch(Protocol):
    def switch(self, on: bool) -> None:
        """Switch on or off. Does nothing if the state is already the requested one."""


class Patches:
    """A group of replacements that are switched on and off together."""

    def __init__(self, patches: Iterable[Patch]) -> None:
        self._patches = list(patches)
        self._saved: list[Patch] = []

    def switch(self, on: bool) -> None:
        if on and not self._saved:
            for owner, name, value in self._patches:
                before = type(owner) if name == "__class__" else vars(owner).get(name, _ABSENT)
                self._saved.append((owner, name, before))
                setattr(owner, name, value)
        while self._saved and not on:
            owner, name, before = self._saved.pop()
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)


class _ModuleAttribute:
    """A module attribute that gives some callers a stand-in for the real value.

    A test's own `mock.patch` or `monkeypatch`, which writes to the module's dict, takes priority.
    """

    def __init__(self, name: str, real: Any, stand_in: Any, shown_to: Role) -> None:
        self.name = name
        self.real = real
        self.stand_in = stand_in
        self.shown_to = shown_to

    @untraced
    def __get__(self, module: ModuleType | None, owner: type | None = None) -> Any:
        if module is None:
            return self
        value = module.__dict__.get(self.name, _ABSENT)
        if value is _ABSENT:
            raise AttributeError(self.name)
        return self.stand_in if value is self.real and caller_role() >= self.shown_to else value

    def __set__(self, module: ModuleType, value: Any) -> None:
        module.__dict__[self.name] = self.real if value is self.stand_in else value

    def __delete__(self, module: ModuleType) -> None:
        del module.__dict__[self.name]


def override_attributes(
    module: ModuleType,
    for_users: Mapping[str, Any],
    for_relays_too: Mapping[str, Any] | None = None,
) -> Patch:
    """Show some callers stand-ins for a module's attributes, by changing the module's class.

    The module's dict is untouched, so the tables in which torch looks up its own functions (for
    Dynamo, TorchScript and torch function modes) hold the real ones whenever they are built.
    """
    attributes = {
        name: _ModuleAttribute(name, vars(module)[name], stand_in, role)
        for role, stand_ins in ((Role.USER, for_users), (Role.RELAY, for_relays_too or {}))
        for name, stand_in in stand_ins.items()
        if name in vars(module)  # not every version of torch has every name
    }
    _overridden.add(module)
    # cloudpickle and similar libraries recognise a module by its exact type, so the subclass has to
    # say how it is pickled.
    by_name = {"__reduce__": lambda self: (importlib.import_module, (self.__name__,))}
    return module, "__class__", type("module", (type(module),), {**attributes, **by_name})


@contextlib.contextmanager
def without_overrides(modules: Iterable[ModuleType] = _overridden) -> Iterator[None]:
    """Restore the modules' class for a while, for code that tests `type(value) is ModuleType`."""
    lifted = Patches((module, "__class__", ModuleType) for module in modules)
    lifted.switch(True)
    try:
        yield
    finally:
        lifted.switch(False)


def shown_to_users(module: ModuleType, name: str) -> Any:
    """The stand-in that `override_attributes` installed for an attribute, or None."""
    attribute = vars(type(module)).get(name)
    return attribute.stand_in if isinstance(attribute, _ModuleAttribute) else None


def restated(module: ModuleType, name: str, stand_in: Any) -> list[Patch]:
    """Change the stand-in that `override_attributes` has installed for an attribute, if any."""
    attribute = vars(type(module)).get(name)
    return [(attribute, "stand_in", stand_in)] if isinstance(attribute, _ModuleAttribute) else []


class _TensorAttribute:
    def __init__(self, real: Any, stand_in: Any, shown_to: Role) -> None:
        self.real = real
        self.stand_in = stand_in
        self.shown_to = shown_to

    @untraced
    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return self.real
        chosen = self.stand_in if caller_role() >= self.shown_to else self.real
        return chosen.__get__(tensor, owner)


def on_tensors(stand_ins: Mapping[str, Any], shown_to: Role = Role.USER) -> list[Patch]:
    """Show some callers stand-ins, functions or properties, for attributes of every tensor."""
    return [
        (torch.Tensor, name, _TensorAttribute(getattr(torch.Tensor, name), stand_in, shown_to))
        for name, stand_in in stand_ins.items()
    ]
