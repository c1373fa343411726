"""Walk and copy what modules pass to each other.

These trees hold more than an op's inputs do: objects such as a KV cache, which a call may change.
A module inside a tree stays closed.
"""

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, Final

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from kernelgauge.generate.copies import private_copy, same_bits
from kernelgauge.generate.layouts import overlaps_itself
from kernelgauge.trial.calls.returned import attributes_of

_CLOSED_PACKAGES: Final = sys.stdlib_module_names | {"torch", "triton", "numpy"}


class TreeLeaf:
    """The base of records that stand in a tree, and are not to be opened."""


def _parts(node: Any, opens_objects: bool) -> dict[Any, Any] | None:
    """The children by key, or None for a leaf."""
    if node is None or callable(node):
        return None
    if isinstance(node, torch.Tensor | torch.Size | ModuleType | TreeLeaf):
        return None
    if isinstance(node, dict):
        # A `ModelOutput` is a dataclass too, and leaves the fields that are None out of its keys.
        fields = getattr(type(node), "__dataclass_fields__", {})
        return {name: getattr(node, name, None) for name in fields} | dict(node)
    if isinstance(node, list | tuple | deque):
        return dict(enumerate(node))
    if not (opens_objects or dataclasses.is_dataclass(node)):
        return None
    package = type(node).__module__.partition(".")[0]
    if package in _CLOSED_PACKAGES and package != "__main__" and type(node) is not SimpleNamespace:
        return None
    return attributes_of(node) or None


def _path_of(node: Any, path: str, key: Any) -> str:
    if isinstance(node, list | tuple | deque):
        return f"{path}[{key}]"
    return f"{path}.{key}" if path else str(key)


def _put(node: Any, key: Any, value: Any) -> None:
    if isinstance(node, dict) and dataclasses.is_dataclass(node):
        object.__setattr__(node, key, value)
        if value is not None:
            node[key] = value
    elif isinstance(node, dict | list | deque):
        node[key] = value
    else:
        object.__setattr__(node, key, value)


def leaves_in(tree: Any, path: str = "", *, opens_objects: bool = True) -> dict[str, Any]:
    """Every leaf by its path. An object that is reached twice is listed under its first path."""
    found: dict[str, Any] = {}
    seen: set[int] = set()

    def visit(node: Any, path: str) -> None:
        parts = _parts(node, opens_objects)
        if parts is None:
            found[path] = node
        elif isinstance(node, tuple) or id(node) not in seen:
            seen.add(id(node))
            for key, child in parts.items():
                visit(child, _path_of(node, path, key))

    visit(tree, path)
    return found


def tensors_in(tree: Any, path: str = "") -> dict[str, torch.Tensor]:
    found = leaves_in(tree, path).items()
    return {at: leaf for at, leaf in found if isinstance(leaf, torch.Tensor)}


def rebuilt(
    tree: Any,
    change: Callable[[str, Any], Any],
    path: str = "",
    *,
    opens_objects: bool = True,
    done: dict[int, Any] | None = None,
) -> Any:
    """A copy with `change(path, leaf)` for each leaf. Trees with one `done` share their objects."""
    copies = {} if done is None else done

    def visit(node: Any, path: str) -> Any:
        parts = _parts(node, opens_objects)
        if parts is None:
            return change(path, copy.copy(node) if type(node) is set else node)
        if isinstance(node, tuple):
            items = [visit(child, _path_of(node, path, key)) for key, child in parts.items()]
            return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
        if id(node) not in copies:
            # The original is kept beside its copy, so that no other object can take its id.
            copies[id(node)] = (made := copy.copy(node)), node
            for key, child in parts.items():
                _put(made, key, visit(child, _path_of(node, path, key)))
        return copies[id(node)][0]

    return visit(tree, path)


def for_tensors(change: Callable[[str, torch.Tensor], Any]) -> Callable[[str, Any], Any]:
    """A `change` for `rebuilt` that leaves all other leaves as they are."""
    return lambda path, leaf: change(path, leaf) if isinstance(leaf, torch.Tensor) else leaf


def assign(live: Any, new: Any, seen: set[int] | None = None) -> Any:
    """Give the objects in `live` the contents of those in `new`. Return what takes its place."""
    seen = set() if seen is None else seen
    ours, theirs = _parts(live, True), _parts(new, True)
    if ours is None or theirs is None or type(live) is not type(new):
        return new
    if id(live) in seen:
        return live
    seen.add(id(live))
    merged = {key: assign(ours.get(key), child, seen) for key, child in theirs.items()}
    if isinstance(live, tuple):
        return new
    if isinstance(live, list | deque):
        live.clear()
        live.extend(merged.values())
        return live
    if isinstance(live, dict):
        for key in live.keys() - merged.keys():
            del live[key]
    for key, child in merged.items():
        _put(live, key, child)
    return live


def is_same(first: Any, second: Any) -> bool:
    """Whether two leaves are equal. Tensors must have the same bits."""
    if first is second:
        return True
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        if first.layout != torch.strided or second.layout != torch.strided:
            first, second = first.to_dense(), second.to_dense()
        return first.device == second.device and same_bits(first, second)
    return type(first) is type(second) and (first == second) is True


def laid_out_like(layout: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values`, which need no gradient, with the strides of `layout`. It may be no copy."""
    if values.layout != torch.strided or layout.shape != values.shape or overlaps_itself(layout):
        return values
    if (layout.stride(), layout.storage_offset()) == (values.stride(), values.storage_offset()):
        return values
    return private_copy(layout.detach()).copy_(values).to(values.dtype)


class Snapshots:
    """Copies of tensors. A tensor has one copy for as long as its values stay the same."""

    def __init__(self) -> None:
        self._latest = WeakTensorKeyDictionary()

    def take(self, _: str, tensor: torch.Tensor) -> torch.Tensor:
        known = self._latest.get(tensor)
        if (
            known is None
            or known.requires_grad != tensor.requires_grad
            or not is_same(known, tensor)
        ):
            known = self._latest[tensor] = private_copy(tensor)
        return known

    def of(self, tree: Any) -> Any:
        return rebuilt(tree, for_tensors(self.take))
