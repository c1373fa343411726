"""The function that a MODULE:NAME names, and its parameters."""

import ast
import contextlib
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelgauge.model.errors import UsageError


@dataclass(frozen=True)
class Named:
    module: str
    name: str  # may have dots, as in `Softmax.apply`

    @classmethod
    def parse(cls, text: str, option: str) -> "Named":
        module, _, name = text.partition(":")
        module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
        if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
            raise UsageError(
                f"{option} must be MODULE:NAME, such as mylib.norm:rms_norm, not {text}"
            )
        return cls(module, name)

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"

    def find(self, module: Any) -> Any:
        return functools.reduce(getattr, self.name.split("."), module)

    def aliases(self) -> list["Named"]:
        """Its names in all modules that are loaded, since callers may take it from any of them."""
        first, dot, rest = self.name.partition(".")
        head = getattr(sys.modules[self.module], first)
        found = (
            Named(module_name, name + dot + rest)
            for module_name, module in list(sys.modules.items())
            for name, value in list(getattr(module, "__dict__", {}).items())
            if value is head
        )
        return list(dict.fromkeys([self, *found]))


def is_apply(function: Callable[..., Any]) -> bool:
    """Whether it is the `apply` of an autograd Function, which takes no keywords."""
    owner = getattr(function, "__self__", None)
    return isinstance(owner, type) and hasattr(owner, "setup_context")


def signature_of(function: Any) -> inspect.Signature | None:
    """The signature by which it is called, or None for native code."""
    with contextlib.suppress(TypeError, ValueError):
        if not is_apply(function):
            inner = getattr(function, "forward", None) or getattr(function, "_init_fn", function)
            return inspect.signature(inner)
        owner = function.__self__
        parameters = list(inspect.signature(owner.forward).parameters.values())
        if "setup_context" not in vars(owner):  # The first parameter is `ctx`.
            parameters = parameters[1:]
        plain = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature(
            [
                parameter.replace(kind=parameter.POSITIONAL_ONLY)
                if parameter.kind is plain
                else parameter
                for parameter in parameters
            ]
        )
    return None


def words_for_sizes(function: Any) -> dict[str, list[str]]:
    """What it calls its tensors' dimensions, in lines such as `batch, _, width = x.shape`."""
    inner = function.__self__.forward if is_apply(function) else function
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(getattr(inner, "_init_fn", inner))))
    except (OSError, TypeError, SyntaxError):
        return {}
    words: dict[str, list[str]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and isinstance(names := node.targets[0], ast.Tuple):
            if shape := re.fullmatch(r"(\w+)\.(shape|size\(\))", ast.unparse(node.value)):
                found = [getattr(target, "id", "").strip("_") for target in names.elts]
                words.setdefault(shape[1], found)
    return words


def by_name(
    signature: inspect.Signature | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Arguments that have no name of their own are `arg0`, `arg1` and so on."""
    parameters = signature.parameters.values() if signature else ()
    names = [
        parameter.name
        for parameter in parameters
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    names += [f"arg{at}" for at in range(len(names), len(args))]
    return dict(zip(names, args, strict=False)) | kwargs
