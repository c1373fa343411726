"""The small values that a declaration is written with."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Final

from kernelgauge.model.errors import DeclarationError, UsageError, describe
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.tree import names_output

Predicate = Callable[..., object]

UPSTREAM: Final = "<upstream gradient>"
"""Stands for the upstream gradients in `clobbers`."""

PRECISIONS: Final = ("tf32", "float16", "bfloat16")
# The faults after which an emulated launch can go on.
WAIVABLE: Final = (
    *(Kind.RACE, Kind.UNINITIALIZED, Kind.OUT_OF_BOUNDS, Kind.FALSE_HINT, Kind.REDUCE_ORDER),
    *(Kind.DEVICE_ASSERT, Kind.DEVICE),
)


@dataclass(frozen=True)
class Size:
    low: int  # already a multiple
    high: int
    multiple_of: int
    multiprocessors: tuple[int, ...] = ()  # the SM counts of the op's `gpus`

    def __contains__(self, value: object) -> bool:
        return type(value) is int and value in range(self.low, self.high + 1, self.multiple_of)


@dataclass(frozen=True)
class Tolerance:
    scale: float = 1.0
    precision: str | None = None
    reason: str = ""
    approximates: float = 0.0

    def __str__(self) -> str:
        parts = [f"{self.scale:g} times the allowance"] if self.scale != 1 else []
        parts += [f"{self.precision} matrix products"] if self.precision else []
        parts += [f"approximates to {self.approximates:g}"] if self.approximates else []
        return f"{', '.join(parts) or 'the default'} ({self.reason or 'no reason given'})"


@dataclass(frozen=True, eq=False)
class Known:
    reason: str
    kind: Kind | None
    when: Predicate | None
    output: str | None = None

    def covers(self, finding: Finding) -> bool:
        """By kind and output alone: `when` is a matter of the case."""
        if self.kind not in (None, finding.kind):
            return False
        return self.output is None or names_output(self.output, finding.subject)


@dataclass(frozen=True)
class Rejects:
    error: type[BaseException] | tuple[type[BaseException], ...]
    when: Predicate


@dataclass(frozen=True, eq=False)
class DeclaredBaseline:
    function: Callable[..., Any]
    compare: bool

    def __call__(self, /, *args: Any, **inputs: Any) -> Any:
        return self.function(*args, **inputs)


def holds(predicate: Predicate | None, params: Mapping[str, Any]) -> bool:
    """Call a `where` or `when` function with the params that it names. None always holds."""
    if predicate is None:
        return True
    accepted = inspect.signature(predicate).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        params = {name: value for name, value in params.items() if name in accepted}
    try:
        return bool(predicate(**params))
    except Exception as error:
        raise DeclarationError(f"a `where` or `when` function raised {describe(error)}") from error


def size(low: int, high: int, multiple_of: int = 1) -> Size:
    """A dimension from `low` to `high` inclusive, drawn with a bias toward edge cases."""
    call = f"kg.size({low!r}, {high!r}, multiple_of={multiple_of!r})"
    if not all(isinstance(n, int) and not isinstance(n, bool) for n in (low, high, multiple_of)):
        raise DeclarationError(f"{call} takes whole numbers")
    if not 0 <= low <= high or multiple_of < 1:
        raise DeclarationError(f"{call} needs 0 <= low <= high and multiple_of >= 1")
    first, last = low + -low % multiple_of, high - high % multiple_of
    if first > last:
        raise DeclarationError(f"{call} holds no multiple of {multiple_of}")
    return Size(first, last, multiple_of)


def tol(
    scale: float = 1.0, precision: str | None = None, reason: str = "", *, approximates: float = 0.0
) -> Tolerance:
    """Loosen the allowance by `scale`, or declare narrower products or an approximate formula."""
    if not (isinstance(approximates, int | float) and 0 <= approximates < 1):
        raise DeclarationError(
            f"kg.tol: approximates must be from 0 to below 1, not {approximates!r}"
        )
    if not (isinstance(scale, int | float) and math.isfinite(scale) and scale > 0):
        raise DeclarationError(f"kg.tol: scale must be a positive number, not {scale!r}")
    if precision is not None and precision not in PRECISIONS:
        raise DeclarationError(
            f"kg.tol: precision must be one of {', '.join(PRECISIONS)}, not {precision!r}"
        )
    return Tolerance(float(scale), precision, reason, float(approximates))


def known(
    reason: str,
    kind: str | None = None,
    when: Predicate | None = None,
    *,
    output: str | int | None = None,
) -> Known:
    """Accept findings of `kind` about `output`, in the cases where `when(**params)` holds."""
    if output is not None and (type(output) not in (str, int) or output == ""):
        raise DeclarationError(
            f"kg.known: output must be a name such as 'result[1]' or 'x.grad', not {output!r}"
        )
    if kind is not None and kind not in set(Kind):
        raise DeclarationError(f"kg.known: kind must be one of {', '.join(Kind)}, not {kind!r}")
    if when is not None and not callable(when):
        raise DeclarationError("kg.known: when must be a function of the params")
    name = None if output is None else str(output)
    return Known(reason, None if kind is None else Kind(kind), when, name)


def rejects(
    error: type[BaseException] | tuple[type[BaseException], ...], when: Predicate
) -> Rejects:
    """Require the kernel to raise `error` in the cases where `when(**params)` holds."""
    errors = error if isinstance(error, tuple) else (error,)
    if not all(
        isinstance(exception, type) and issubclass(exception, BaseException) for exception in errors
    ):
        raise DeclarationError(f"kg.rejects: {error!r} is not an exception class")
    if not callable(when):
        raise DeclarationError("kg.rejects: when must be a function of the params")
    return Rejects(error, when)


def baseline(function: Callable[..., Any], compare: bool = False) -> DeclaredBaseline:
    """A value of `baselines` that is timed though its values differ on purpose."""
    if isinstance(function, DeclaredBaseline):
        function = function.function
    if not callable(function):
        raise DeclarationError(f"kg.baseline takes a function of the inputs, not {function!r}")
    if not isinstance(compare, bool):
        raise DeclarationError(f"kg.baseline: compare must be True or False, not {compare!r}")
    return DeclaredBaseline(function, compare)


def waivers(given: Mapping[str, str]) -> dict[Kind, str]:
    """The kinds of fault that are not to raise, each with its reason."""
    if not isinstance(given, Mapping):
        raise UsageError(f"waive takes a dict of reasons by kind of fault, not {given!r}")
    for kind, reason in given.items():
        if kind not in WAIVABLE:
            raise UsageError(f"cannot waive {kind!r}: choose from {', '.join(WAIVABLE)}")
        if not (isinstance(reason, str) and reason.strip()):
            raise UsageError(f"give a reason for waiving {kind}")
    return {Kind(kind): reason.strip() for kind, reason in given.items()}
