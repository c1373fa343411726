"""The code by which a declaration calls the kernel and the reference on its inputs."""

import inspect
from collections.abc import Sequence
from inspect import Parameter

_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_TELLING = 3  # letters of a name


def _code(function: str, inputs: Sequence[str], arguments: Sequence[str]) -> str:
    if sorted(arguments) == sorted(f"{name}={name}" for name in inputs):
        return function
    return f"lambda {', '.join(inputs)}: {function}({', '.join(arguments)})"


def _extends(first: str, second: str) -> bool:
    shorter, longer = sorted((first, second), key=len)
    return len(shorter) >= _TELLING and longer.startswith(shorter)


def call_kernel(function: str, signature: inspect.Signature | None, inputs: Sequence[str]) -> str:
    parameters = signature.parameters if signature else {}
    unnamed = [name for name in inputs if name not in parameters and name.startswith("arg")]
    by_position = (Parameter.POSITIONAL_ONLY, *[Parameter.POSITIONAL_OR_KEYWORD] * bool(unnamed))
    first = [name for name, one in parameters.items() if name in inputs and one.kind in by_position]
    named = [f"{name}={name}" for name in inputs if name not in (*first, *unnamed)]
    return _code(function, inputs, [*first, *unnamed, *named])


def call_reference(
    function: str, signature: inspect.Signature | None, inputs: Sequence[str]
) -> tuple[str, list[str]]:
    """By name where the names agree, and else in order. Also the inputs that it cannot take."""
    parameters = list(signature.parameters.values()) if signature else []
    kinds = {one.kind for one in parameters}
    named = [one for one in parameters if one.kind in (*_BY_KEYWORD, one.POSITIONAL_ONLY)]
    if not named and (signature is None or Parameter.VAR_POSITIONAL in kinds):
        return _code(function, inputs, inputs), []
    given = {one.name: one.name for one in named if one.name in inputs}
    left = [name for name in inputs if name not in given]
    for one in (one for one in named if one.name not in given):  # `eps` may be `epsilon`
        if alike := next((name for name in left if _extends(name, one.name)), None):
            given[one.name] = left.pop(left.index(alike))
    for at, one in enumerate(named):
        # One with a default is given only the input in its own place.
        in_place = at < len(inputs) and inputs[at] in left and Parameter.VAR_KEYWORD not in kinds
        if one.name not in given and left and (one.default is one.empty or in_place):
            given[one.name] = left.pop(left.index(inputs[at]) if in_place else 0)
    arguments = [
        f"{one.name}=" * (one.kind in _BY_KEYWORD) + given[one.name]
        for one in named
        if one.name in given
    ]
    if Parameter.VAR_KEYWORD in kinds:
        arguments, left = [*arguments, *(f"{name}={name}" for name in left)], []
    return _code(function, inputs, arguments), left


def taking(code: str, index: str) -> str:
    """`code`, from one of the functions above, with only this part of its result."""
    if not code.startswith("lambda "):
        code = f"lambda **inputs: {code}(**inputs)"
    return f"{code}[{index}]"
