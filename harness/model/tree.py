"""Walk inputs and results that nest lists, tuples, dicts, dataclasses and `nn.Module`s."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Final

RESULT: Final = "result"  # the root of the paths of what a function returns
GRAD: Final = ".grad"  # follows the path of an input, to name its gradient


def _is_record(node: Any) -> bool:
    return dataclasses.is_dataclass(node) and not isinstance(node, type)


def _is_module(node: Any) -> bool:
    return hasattr(type(node), "named_parameters") and hasattr(type(node), "named_buffers")


@lru_cache(maxsize=256)
def _is_leaf(kind: type) -> bool:
    nests = issubclass(kind, Mapping | list | tuple) or dataclasses.is_dataclass(kind)
    return not (nests or hasattr(kind, "named_parameters"))


def _children(node: Any, path: str) -> list[tuple[Any, str, Any]] | None:
    """The key, path and value of each child, or None for a leaf."""
    kind: type = type(node)
    if _is_leaf(kind):
        return None
    dot = f"{path}." if path else ""
    if isinstance(node, Mapping):
        return [(key, f"{dot}{key}", value) for key, value in node.items()]
    if isinstance(node, list | tuple):
        return [(at, f"{path}[{at}]", value) for at, value in enumerate(node)]
    if _is_module(node):
        state = [*node.named_parameters(), *node.named_buffers()]
        return [(id(tensor), f"{dot}{name}", tensor) for name, tensor in state]
    if _is_record(node):
        names = [field.name for field in dataclasses.fields(node)]
        return [(name, f"{dot}{name}", getattr(node, name)) for name in names]
    return None


def leaves(tree: Any, path: str = "") -> dict[str, Any]:
    """Every leaf by its path, such as `params[2]` or `result.loss`."""
    children = _children(tree, path)
    if children is None:
        return {path: tree}
    return {at: leaf for _, inner, child in children for at, leaf in leaves(child, inner).items()}


def map_leaves(change: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """A tree of the same types and shape, with `change(path, leaf)` for each leaf."""
    children = _children(tree, path)
    if children is None:
        return change(path, tree)
    mapped = {key: map_leaves(change, child, inner) for key, inner, child in children}
    if _is_module(tree):
        return copy.deepcopy(tree, mapped)  # keyed by id, so it serves as the memo
    if _is_record(tree):
        record = copy.copy(tree)
        for name, value in mapped.items():
            object.__setattr__(record, name, value)  # frozen dataclasses too
        return record
    if isinstance(tree, Mapping):
        return mapped
    if hasattr(tree, "_fields"):
        return type(tree)(*mapped.values())
    return type(tree)(list(mapped.values()))


def names_output(key: str, name: str) -> bool:
    """Whether a user's `key` means the output `name`, or a list or dict that holds it."""
    if name.endswith(GRAD):
        stem = name.removesuffix(GRAD)
        return key in (name, f"grad_{stem}", f"d{stem}") or (
            key.endswith(GRAD) and is_under(stem, key.removesuffix(GRAD))
        )
    return any(is_under(name, root) for root in (key, f"{RESULT}.{key}", f"{RESULT}[{key}]"))


def is_under(path: str, root: str) -> bool:
    """Whether `path` is `root` or lies inside it."""
    return path == root or path.startswith((f"{root}.", f"{root}["))
