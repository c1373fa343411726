"""Undo, for the twin, the patches that were made in a class or a Python module.

`modeling_llama.apply_rotary_pos_emb = fused` changes both models, which would then agree whatever
`fused` does. The source file still has the function that was replaced, so the twin is given that.
"""

import __future__

import ast
import functools
import inspect
import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, Final

import torch
from torch import nn

from kernelgauge.check.models.state import ModelTree
from kernelgauge.check.models.trees import TreeLeaf
from kernelgauge.model.errors import Unsupported, describe
from kernelgauge.model.places import is_harness

_DEEPEST_WRAPPING: Final = 6


@dataclass(frozen=True)
class SharedPatch:
    """A function that its class or Python module no longer holds."""

    module: ModuleType
    qualified_name: str  # such as `rotate` or `Norm.forward`
    owner: type | None  # None for a global
    replacement: Any

    def __str__(self) -> str:
        return f"{self.module.__name__}.{self.qualified_name}"

    def put(self, function: Any) -> None:
        setattr(self.owner or self.module, self.qualified_name.rpartition(".")[2], function)

    @property
    def original(self) -> Any:
        return _defined_again(self.module, self.qualified_name, self.owner, _source(self.module))


@dataclass(frozen=True)
class DecoratedFunction(TreeLeaf):
    """Stands in a bundle for a module that a decorator made of a function, as `kernels` does.

    The class of such a module has no name by which a replay could find it.
    """

    module: ModuleType
    name: str

    def made_again(self) -> Any:
        made = _defined_again(self.module, self.name, None, _source(self.module))
        if not isinstance(made, nn.Module):
            raise Unsupported(f"{self.module.__name__}.{self.name} is no longer a module")
        return made


def by_its_function(_: str, leaf: Any) -> Any:
    """A `DecoratedFunction` for a module that is one, and any other leaf as it is."""
    is_nameless = isinstance(leaf, nn.Module) and "<locals>" in type(leaf).__qualname__
    if not is_nameless or "forward" in vars(leaf) or leaf.state_dict():
        return leaf
    for function in _wrapped(type(leaf).forward):
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        definition = module and _definition(_source(module), function.__code__.co_qualname)
        if module and definition and definition.decorator_list and "." not in function.__qualname__:
            return DecoratedFunction(module, definition.name)
    return leaf


@functools.lru_cache(maxsize=64)
def _defined_again(module: ModuleType, qualified_name: str, owner: type | None, source: str) -> Any:
    """Runs the function's `def` again, and no other statement of its file."""
    definition = _definition(source, qualified_name)
    if definition is None:
        raise Unsupported(f"{module.__file__} no longer defines {qualified_name}")
    # A method that calls `super()` looks for `__class__` in the scope around it.
    tree: Any = ast.parse(f"def _define(__class__): return {definition.name}")
    tree.body[0].body.insert(0, definition)
    flags = __future__.annotations.compiler_flag
    made: dict[str, Any] = {}
    try:
        exec(compile(tree, str(module.__file__), "exec", flags), vars(module), made)
        return made["_define"](owner)
    except Exception as error:
        raise Unsupported(
            f"{module.__name__}.{qualified_name} is patched for the reference too, and its source "
            f"does not give the original back: {describe(error)}. Patch the model's instances"
        ) from error


def _source(module: ModuleType) -> str:
    return "".join(linecache.getlines(getattr(module, "__file__", None) or "", vars(module)))


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> ast.Module:
    return ast.parse(source)


def _definition(source: str, qualified_name: str) -> ast.FunctionDef | None:
    """The last `def` of that name. One under an `if` or a `try` is a fallback, and is not taken."""
    names = qualified_name.replace("<locals>.", "").split(".")
    if f"def {names[-1]}(" not in source:
        return None
    node: Any = _parsed(source)
    for name in names:
        found = [child for child in node.body if getattr(child, "name", None) == name]
        if not found:
            return None
        node = found[-1]
    if not isinstance(node, ast.FunctionDef):
        return None
    # A library may define a function in Python, and then import a faster one in its place.
    for later in ast.walk(_parsed(source)):
        if isinstance(later, ast.alias) and later.lineno > node.lineno:
            if (later.asname or later.name) == qualified_name:
                return None
    return node


def _wrapped(value: Any, depth: int = 0) -> Iterator[FunctionType]:
    """The value if it is a function, and the functions that it may be a wrapper of."""
    inner = [getattr(value, name, None) for name in ("__wrapped__", "__func__", "fget", "func")]
    if isinstance(value, FunctionType):
        yield value
        for cell in value.__closure__ or ():
            try:
                inner.append(cell.cell_contents)
            except ValueError:  # The variable is not yet bound.
                continue
    for other in inner:
        if callable(other) and not isinstance(other, type) and depth < _DEEPEST_WRAPPING:
            yield from _wrapped(other, depth + 1)


def _patch_at(module: ModuleType, owner: type | None, name: str) -> SharedPatch | None:
    value = vars(owner or module)[name]
    qualified = f"{owner.__qualname__}.{name}" if owner else name
    if isinstance(value, type) or is_harness(str(getattr(value, "__module__", ""))):
        return None

    def is_original(function: Any) -> bool:
        if not isinstance(function, FunctionType) or function.__globals__ is not vars(module):
            return False
        return function.__code__.co_qualname == qualified

    if is_original(value) or (definition := _definition(_source(module), qualified)) is None:
        return None
    # A decorator may have made anything of the function, such as a kernel or a custom operator.
    is_decorated = bool(definition.decorator_list)
    if is_decorated and not isinstance(value, FunctionType | functools.partial):
        return None
    layers = list(_wrapped(value))
    if any(map(is_original, layers)):
        package = layers[0].__globals__.get("__name__", "").partition(".")[0]
        is_librarys_own = "." in module.__name__ and module.__name__.startswith(f"{package}.")
        if is_decorated or is_librarys_own or package == "torch":
            return None
    return SharedPatch(module, qualified, owner, value)


def _is_pythons(module: ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    return package in sys.stdlib_module_names and package != "__main__"


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def shared_patches(twin: ModelTree) -> list[SharedPatch]:
    """The patches of `torch.nn.functional`, and of whatever the twin's `forward` methods name."""
    patches: list[SharedPatch] = []
    seen: set[tuple[Any, str]] = set()

    def visit(owner: type | ModuleType, name: str, classes: tuple[type, ...]) -> None:
        if (owner, name) in seen or name not in vars(owner):
            return
        seen.add((owner, name))
        value = vars(owner)[name]
        module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
        if module is None or _is_pythons(module):
            return
        if not (callable(value) or inspect.ismethoddescriptor(value)):
            return
        if patch := _patch_at(module, owner if isinstance(owner, type) else None, name):
            patches.append(patch)
            value = patch.original
        if module is torch.nn.functional:
            return
        for function in _wrapped(value):
            home = sys.modules.get(function.__globals__.get("__name__", ""))
            names = list(_names_in(function.__code__))
            if home is None:
                continue
            named = [vars(home).get(name) for name in names]
            libraries = [
                item for item in named if isinstance(item, ModuleType) and item is not torch
            ]
            places: list[type | ModuleType] = [*classes, home, *libraries]
            for place in places:
                for used in names:
                    visit(place, used, classes)

    for name in list(vars(torch.nn.functional)):
        visit(torch.nn.functional, name, ())
    for kind in dict.fromkeys(map(type, twin.paths)):
        classes = tuple(base for base in kind.__mro__ if base not in (nn.Module, object))
        for base in classes:
            visit(base, "forward", classes)
    return patches


def replaced_without_source(twin: ModelTree) -> list[str]:
    """A sentence for each class whose `forward` is another's, and cannot be had back."""
    sentences = []
    for kind in dict.fromkeys(map(type, twin.paths)):
        owner = next(base for base in kind.__mro__ if "forward" in vars(base))
        module, forward = sys.modules.get(owner.__module__), vars(owner)["forward"]
        if owner is nn.Module or (module is not None and _source(module)):
            continue
        names = [function.__code__.co_qualname for function in _wrapped(forward)]
        if names and f"{owner.__qualname__}.forward" not in names:
            sentences.append(
                f"{owner.__qualname__}.forward was replaced for the reference too, and the class "
                "has no source file to take the original from. Patch the model's instances instead"
            )
    return sentences
