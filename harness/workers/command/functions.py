"""The function that a MODULE:NAME names, and its parameters."""

import contextlib
import difflib
import functools
import inspect
import sys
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

    def function_in(self, module: Any, option: str) -> Any:
        """Raises UsageError, which names the `option`, unless the module has such a function."""
        try:
            found = self.find(module)
        except AttributeError:
            close = difflib.get_close_matches(self.name, dir(module), 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise UsageError(f"{option}: {self.module} has no {self.name}{hint}") from None
        self.require_function(found, option)
        return found

    def require_function(self, found: Any, option: str) -> None:
        if isinstance(found, type) and hasattr(found, "setup_context"):
            raise UsageError(f"{option}: {self.name} is an autograd Function, so name {self}.apply")
        is_kernel = any(base.__name__ == "KernelInterface" for base in type(found).__mro__)
        if isinstance(found, type) or not callable(found) or is_kernel:
            what = "a Triton kernel" if is_kernel else "not a function"
            raise UsageError(f"{option}: {self} is {what}: name a function that takes the tensors")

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
