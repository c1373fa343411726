"""The code by which a declaration calls the kernel and the reference on its inputs."""

import inspect
from collections.abc import Sequence
from inspect import Parameter

_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_SHORTEST_PREFIX = 3  # letters that two names must share to be taken for the same parameter


def _code(function: str, inputs: Sequence[str], arguments: Sequence[str]) -> str:
    if sorted(arguments) == sorted(f"{name}={name}" for name in inputs):
        return function
    return f"lambda {', '.join(inputs)}: {function}({', '.join(arguments)})"


def _are_alike(first: str, second: str) -> bool:
    shorter, longer = sorted((first, second), key=len)
    return len(shorter) >= _SHORTEST_PREFIX and longer.startswith(shorter)


def call_kernel(function: str, signature: inspect.Signature | None, inputs: Sequence[str]) -> str:
    parameters = signature.parameters if signature else {}
    unnamed = [name for name in inputs if name not in parameters and name.startswith("arg")]
    by_position: list[object] = [Parameter.POSITIONAL_ONLY]
    if unnamed:  # All that come before `*args` must be passed by position too.
        by_position.append(Parameter.POSITIONAL_OR_KEYWORD)
    first = [
        name
        for name, parameter in parameters.items()
        if name in inputs and parameter.kind in by_position
    ]
    named = [f"{name}={name}" for name in inputs if name not in (*first, *unnamed)]
    return _code(function, inputs, [*first, *unnamed, *named])


def call_reference(
    function: str, signature: inspect.Signature | None, inputs: Sequence[str]
) -> tuple[str, list[str]]:
    """Return the call's code, and the inputs that the reference has no parameter for.

    Inputs are matched to parameters by name, then by a like name, and then in order.
    """
    parameters = list(signature.parameters.values()) if signature else []
    kinds = {parameter.kind for parameter in parameters}
    named = [
        parameter
        for parameter in parameters
        if parameter.kind in (*_BY_KEYWORD, parameter.POSITIONAL_ONLY)
    ]
    if not named and (signature is None or Parameter.VAR_POSITIONAL in kinds):
        return _code(function, inputs, inputs), []
    given = {parameter.name: parameter.name for parameter in named if parameter.name in inputs}
    left = [name for name in inputs if name not in given]
    for parameter in named:  # `eps` may be `epsilon`
        if parameter.name in given:
            continue
        if alike := next((name for name in left if _are_alike(name, parameter.name)), None):
            given[parameter.name] = left.pop(left.index(alike))
    for at, parameter in enumerate(named):
        # A parameter with a default is given only the input at its own position.
        in_place = at < len(inputs) and inputs[at] in left and Parameter.VAR_KEYWORD not in kinds
        if (
            parameter.name not in given
            and left
            and (parameter.default is parameter.empty or in_place)
        ):
            given[parameter.name] = left.pop(left.index(inputs[at]) if in_place else 0)
    arguments = []
    for parameter in named:
        if parameter.name in given:
            keyword = f"{parameter.name}=" if parameter.kind in _BY_KEYWORD else ""
            arguments.append(keyword + given[parameter.name])
    if Parameter.VAR_KEYWORD in kinds:
        arguments, left = [*arguments, *(f"{name}={name}" for name in left)], []
    return _code(function, inputs, arguments), left


def indexed(code: str, index: str) -> str:
    """Change the code of a call, from `call_kernel`, to return only this part of its result."""
    if not code.startswith("lambda "):
        code = f"lambda **inputs: {code}(**inputs)"
    return f"{code}[{index}]"
