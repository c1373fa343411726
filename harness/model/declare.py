"""`kg.op`: turn a declaration into an `Op`, or say what is wrong with it."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from kernelgauge.model.errors import DeclarationError, UsageError
from kernelgauge.model.gpus import GPUS
from kernelgauge.model.guarantees import BatchInvariant, guarantee_of
from kernelgauge.model.op import Op, Workload, dtype_name
from kernelgauge.model.options import Known, Predicate, Rejects, Size, Tolerance

if TYPE_CHECKING:
    import torch

DECLARED: Final = "__kernelgauge_ops__"
"""The module attribute that lists a module's own ops, whether or not they are bound to names."""

DEFAULT_DTYPES: Final = ("float32", "float16", "bfloat16")
_DTYPE_ALIASES: Final = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class FixedInputs:
    """The builder of an op that exists for one assertion, and belongs to no module."""

    inputs: Mapping[str, Any]

    def __call__(self, make: object) -> Mapping[str, Any]:
        return self.inputs


def op(
    *,
    kernel: Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    params: Mapping[str, Any] | None = None,
    dtypes: Sequence[torch.dtype | str] = DEFAULT_DTYPES,
    mutates: Sequence[str] = (),
    steps: int = 1,
    workloads: Sequence[Mapping[str, Any]] = (),
    baselines: Mapping[str, Callable[..., Any]] | None = None,
    name: str | None = None,
    clobbers: Sequence[str] = (),
    cases: Sequence[Mapping[str, Any] | str | os.PathLike[str]] = (),
    where: Predicate | None = None,
    select: Callable[[Any, Any], Any] | None = None,
    properties: Sequence[Callable[[Any, Any], object]] | Callable[[Any, Any], object] = (),
    tolerance: Tolerance | Mapping[str, Tolerance] | None = None,
    known: Sequence[Known] = (),
    rejects: Sequence[Rejects] = (),
    devices: Sequence[str] | None = None,
    guarantees: Sequence[str | BatchInvariant] = (),
    gpus: Sequence[str] | None = None,
    contiguous_upstream: bool = False,
    must_launch: bool = False,
    dry_runs: Sequence[Mapping[str, Any]] = (),
    headroom: float = 8,
) -> Callable[[Callable[..., Mapping[str, Any]]], Op]:
    """Declare an op. The decorated `builder(make, **params)` returns the inputs, by name.

    `kernel` and `reference` are each called as `f(**inputs)`. docs/api.md has every argument.
    """

    def declare(builder: Callable[..., Mapping[str, Any]]) -> Op:
        namespace, line = _declaring_module()
        file = Path(namespace.get("__file__", "<interactive>")).absolute()
        label = str(name or getattr(builder, "__name__", "op"))
        try:
            cards = _gpus(gpus)
            space = {
                key: _aimed_at(cards, _param(key, spec))
                for key, spec in _dict("params", params).items()
            }
            precisions = tuple(dict.fromkeys(map(parse_dtype, _several(dtypes))))
            promises = _several(guarantees)
            declared = Op(
                name=label,
                file=file,
                line=line,
                module=namespace.get("__name__", ""),
                builder=builder,
                kernel=kernel,
                reference=reference,
                params=space,
                dtypes=precisions,
                mutates=_all_of("mutates", mutates, str),
                steps=steps,
                workloads=tuple(
                    _workload(entry, space, precisions) for entry in _several(workloads)
                ),
                baselines=_dict("baselines", baselines),
                clobbers=_all_of("clobbers", clobbers, str),
                cases=tuple(_pinned(entry, space, file) for entry in _several(cases)),
                where=where,
                select=select,
                properties=_several(properties),
                tolerance=_tolerances(tolerance),
                known=_all_of("known", known, Known),
                rejects=_all_of("rejects", rejects, Rejects),
                devices=None if devices is None else _all_of("devices", devices, str),
                guarantees=tuple(dict.fromkeys(map(guarantee_of, promises))),
                batches=tuple(
                    promise for promise in promises if isinstance(promise, BatchInvariant)
                ),
                gpus=cards,
                contiguous_upstream=bool(contiguous_upstream),
                must_launch=bool(must_launch),
                dry_runs=tuple(
                    _workload(entry, space, precisions[:1]) for entry in _several(dry_runs)
                ),
                headroom=headroom,
            )
            _validate(declared)
        except DeclarationError as error:
            raise DeclarationError(f"op {label}: {error}") from None
        # Only what a module declares while it is imported can be found again by a worker.
        imported = "__file__" in namespace and namespace.get("__name__") != "__main__"
        if imported and not isinstance(builder, FixedInputs):
            namespace.setdefault(DECLARED, []).append(declared)
        return declared

    return declare


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype:
    import torch

    name = str(dtype).removeprefix("torch.")
    found = getattr(torch, _DTYPE_ALIASES.get(name, name), None)
    if not isinstance(found, torch.dtype):
        raise DeclarationError(f"{dtype!r} is not a dtype, such as bfloat16")
    return found


def parse_dtypes(names: Sequence[str] | None) -> tuple[torch.dtype, ...] | None:
    """The values of `--dtype`, each of which may be a comma-separated list."""
    split = [name.strip() for given in names or () for name in given.split(",")]
    try:
        return tuple(map(parse_dtype, split)) or None
    except UsageError as error:
        raise UsageError(f"--dtype: {error}") from None


def _declaring_module() -> tuple[dict[str, Any], int]:
    """The globals and current line of the module being run: a factory may live in another."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_code.co_name != "<module>" and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_globals, frame.f_lineno


def _several(value: Any) -> tuple[Any, ...]:
    """One item stands for a list of one."""
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return tuple(value)
    return () if value is None else (value,)


def _all_of(argument: str, value: Any, kind: type) -> tuple[Any, ...]:
    items = _several(value)
    if not all(isinstance(item, kind) for item in items):
        wanted = "names" if kind is str else f"kg.{argument}(...)"
        raise DeclarationError(f"`{argument}` must be a list of {wanted}, not {value!r}")
    return items


def _aimed_at(cards: Sequence[str], spec: Any) -> Any:
    """A size is also tried around the SM count of each card that the op is for."""
    if not isinstance(spec, Size):
        return spec
    return replace(spec, multiprocessors=tuple(GPUS[name].multiprocessors for name in cards))


def _gpus(given: Any) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.lower() for name in _all_of("gpus", given, str)))
    if given is not None and (not names or not GPUS.keys() >= set(names)):
        raise DeclarationError(f"`gpus` may hold {', '.join(GPUS)}, not {given!r}")
    return names


def _dict(argument: str, value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise DeclarationError(f"`{argument}` must be a dict, not {value!r}")
    return dict(value or {})


def _param(name: str, spec: Any) -> Any:
    if isinstance(spec, Size):
        return spec
    if isinstance(spec, list | tuple | range) and len(spec):
        return tuple(spec)
    from hypothesis.strategies import SearchStrategy

    if isinstance(spec, SearchStrategy):
        return spec
    raise DeclarationError(
        f"param `{name}` must be kg.size(low, high), a non-empty list of choices "
        f"or a Hypothesis strategy, not {spec!r}"
    )


def _complete(what: str, given: Any, space: Mapping[str, Any]) -> dict[str, Any]:
    """Give the params left out their first choice. An extra "dtype" is kept."""
    given = _dict(what, given)
    if unknown := [name for name in given if name not in space and name != "dtype"]:
        raise DeclarationError(
            f"`{what}` names `{unknown[0]}`, which is not a param ({', '.join(space) or 'none'})"
        )
    params = {name: given[name] if name in given else _first(spec) for name, spec in space.items()}
    return params | given


def _first(spec: Any) -> Any:
    if isinstance(spec, Size):
        return min(spec.low or spec.multiple_of, spec.high)  # an empty tensor measures nothing
    if isinstance(spec, tuple):
        return spec[0]
    from kernelgauge.model.strategies import simplest

    return simplest(spec, lambda _: True)


def _workload(given: Any, space: Mapping[str, Any], dtypes: tuple[torch.dtype, ...]) -> Workload:
    params = _complete("workloads", given, space)
    if "dtype" in params and "dtype" not in space:
        return Workload(params, (parse_dtype(params.pop("dtype")),))
    return Workload(params, dtypes)


def _pinned(case: Any, space: Mapping[str, Any], file: Path) -> Mapping[str, Any] | Path:
    if not isinstance(case, str | os.PathLike):
        return _complete("cases", case, space)
    beside = file.parent / case
    return beside if beside.exists() or not Path(case).exists() else Path(case).absolute()


def _tolerances(given: Any) -> dict[str, Tolerance]:
    by_name = {"": given} if isinstance(given, Tolerance) else given or {}
    if not isinstance(by_name, Mapping) or not all(
        isinstance(given, Tolerance) for given in by_name.values()
    ):
        raise DeclarationError(
            f"`tolerance` must be kg.tol(...), or a dict of them by result name, not {given!r}"
        )
    return {str(name): given for name, given in by_name.items()}


def _validate(op: Op) -> None:
    optional = {"reference": op.reference, "where": op.where, "select": op.select}
    functions = [
        ("the builder", op.builder),
        ("`kernel`", op.kernel),
        *((f"`{name}`", function) for name, function in optional.items() if function is not None),
        *((f"baseline `{name}`", function) for name, function in op.baselines.items()),
        *(("each of `properties`", function) for function in op.properties),
    ]
    for role, function in functions:
        if not callable(function):
            raise DeclarationError(f"{role} must be callable, not {function!r}")
    if op.reference is None and not op.properties:
        raise DeclarationError("give a `reference`, or `properties` to check the result with")
    if not op.dtypes:
        raise DeclarationError("`dtypes` is empty")
    if not isinstance(op.steps, int) or op.steps < 1:
        raise DeclarationError(f"`steps` must be a whole number from 1, not {op.steps!r}")
    if type(op.headroom) not in (int, float) or not 1 <= op.headroom < math.inf:
        raise DeclarationError(
            f"`headroom` must be a factor from 1, which turns it off, not {op.headroom!r}"
        )
    if both := set(op.mutates) & set(op.clobbers):
        raise DeclarationError(f"`{both.pop()}` is in both `mutates` and `clobbers`")
    if op.devices is not None and (not op.devices or set(op.devices) - {"cpu", "cuda"}):
        raise DeclarationError(f"`devices` may hold 'cpu' and 'cuda', not {list(op.devices)}")
    for case in op.cases:
        if isinstance(case, Mapping) and "dtype" in case and "dtype" not in op.params:
            if (dtype := parse_dtype(case["dtype"])) not in op.dtypes:
                raise DeclarationError(f"`cases` names {dtype_name(dtype)}, not one of `dtypes`")
    try:
        inspect.signature(op.builder).bind(None, **dict.fromkeys(op.params))
    except TypeError as error:
        expected = ", ".join(["make", *op.params])
        raise DeclarationError(f"the builder must take ({expected}): {error}") from None
