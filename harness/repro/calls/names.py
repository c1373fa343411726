"""Name a function or a class so that another process can find it in today's source."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, Final

from kernelgauge.model.places import is_harness
from kernelgauge.workers.sources import is_installed

# The attributes by which a decorator's result holds what it decorates. An autotuner has `fn`.
WRAPPED: Final = ("fn", "__wrapped__")
_DEEPEST_WRAPPING: Final = 8
_MODEL_PARTS: Final = "kernelgauge.check.models"  # Its classes hold the modules that it compares.


@dataclass(frozen=True)
class GlobalName:
    module: ModuleType
    path: tuple[str, ...]  # attributes, from the module on


def file_of(module: ModuleType) -> str | None:
    """The source file of a module. Code that was typed at a prompt has none."""
    file = vars(module).get("__file__")
    return file if isinstance(file, str) and file.endswith(".py") else None


def is_internal(module: str) -> bool:
    """Whether a module is the harness's, and has nothing that a bundle may name."""
    return is_harness(module) and not module.startswith(_MODEL_PARTS)


def _is_our_wrapper(value: Any) -> bool:
    is_ours = isinstance(value, FunctionType) and is_harness(value.__globals__.get("__name__", ""))
    return is_ours and hasattr(value, "__wrapped__")


def without_our_wrappers(value: Any) -> Any:
    """A replay has none of the wrappers with which the harness watches calls."""
    while _is_our_wrapper(value):
        value = value.__wrapped__
    return value


def _layers(value: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The value and all that it wraps, each with the attributes that lead there."""
    path: tuple[str, ...] = ()
    for _ in range(_DEEPEST_WRAPPING):
        value = without_our_wrappers(value)
        yield path, value
        attributes = getattr(value, "__dict__", {})
        step = next((name for name in WRAPPED if callable(attributes.get(name))), None)
        if step is None:
            return
        path, value = (*path, step), attributes[step]


def _likely_names(value: Any) -> Iterator[tuple[str, str]]:
    for _, layer in _layers(getattr(value, "_init_fn", value)):  # That is a custom op's function.
        module = getattr(layer, "__module__", None)
        for name in (getattr(layer, "__qualname__", None), getattr(layer, "__name__", None)):
            if isinstance(name, str):
                if isinstance(module, str):
                    yield module, name
                # Torch's functions in C++ do not know their public names.
                yield from (("torch", name), ("torch", f"Tensor.{name}"))
                yield "torch.nn.functional", name


def own_name(value: Any) -> GlobalName | None:
    """The name that a `def` or a `class` gave it, if that still leads to it."""
    for module_name, name in _likely_names(value):
        found = module = sys.modules.get(module_name)
        for part in name.split("."):
            found = getattr(found, part, None)
        if module is not None and found is not None and can_be_imported(module):
            for steps, layer in _layers(found):
                if layer is value:
                    return GlobalName(module, (*name.split("."), *steps))
    return None


def assigned_name(value: Any) -> GlobalName | None:
    """A global of the user's own files that holds it, such as `fast = torch.compile(slow)`."""
    for module in list(sys.modules.values()):
        file = file_of(module) if isinstance(module, ModuleType) else None
        if file and not is_harness(module.__name__) and not is_installed(file):
            for name, held in list(vars(module).items()):
                if without_our_wrappers(held) is value:
                    return GlobalName(module, (name,))
    return None


def can_be_imported(module: ModuleType) -> bool:
    """An extension that was built on the fly is known only through a global that holds it."""
    package = module.__name__.partition(".")[0]
    if file_of(module) or package in sys.stdlib_module_names:
        return True
    if package != module.__name__:
        return package in sys.modules and can_be_imported(sys.modules[package])
    file = vars(module).get("__file__")
    return isinstance(file, str) and is_installed(file)
