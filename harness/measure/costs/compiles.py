"""How many kernels a GPU would compile as the sizes around a workload change."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kernelgauge import bridge
from kernelgauge.generate.copies import tensors
from kernelgauge.measure.costs.plan import DryRunPlan, Figure
from kernelgauge.measure.costs.trace import Tracer
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.options import Size

# Triton specialises an integer on whether this divides it.
_ALIGNMENT = 16
# Nearby sizes, in sixteenths of the size. All lie above half of it, so a block size that is the
# next power of two stays the same.
_SIXTEENTHS = (15, 14, 12, 10, 9)
_MOST_NEIGHBOURS = 8  # for each param
# With more input tensors than this, only one other size is tried for each param. Building the
# inputs is slow, and one other size is enough to reveal a size that is a constexpr.
_MANY_TENSORS = 200
# A constexpr follows a size if the nearby sizes give it this many new values.
_GROWING_VALUES = 3

_Kernel = tuple[str, str]  # phase and name


def is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def nearby(value: int, domain: Any) -> list[int]:
    """Other values that a size is likely to take in the same job."""
    if isinstance(domain, tuple):
        return [choice for choice in domain if is_count(choice) and choice != value]
    step = domain.multiple_of if isinstance(domain, Size) else 1
    coarse = step * _ALIGNMENT if value >= step * _ALIGNMENT**2 else step
    smaller = [value * share // 16 // coarse * coarse for share in _SIXTEENTHS]
    larger = [value + step, value + 2 * step] if value < _ALIGNMENT * step else []
    values = dict.fromkeys([*smaller, value - step, *larger])
    return [other for other in values if other > 0 and other != value]


def _neighbours(plan: DryRunPlan, most: int) -> Iterator[tuple[str, DryRunPlan]]:
    for param, value in plan.params.items():
        if not is_count(value):
            continue
        others = nearby(value, plan.op.params[param])
        allowed = filter(None, (plan.at(param, other) for other in others))
        yield from ((param, neighbour) for neighbour in itertools.islice(allowed, most))


def _is_flag_or_block(value: str) -> bool:
    """Flags and powers of two take few values, however many sizes a job has."""
    return value in ("True", "False", "None") or (value.isdecimal() and int(value).bit_count() <= 1)


def _size_followed(seen: dict[str, str], tried: Counter[str]) -> str:
    """The size that gave a constexpr a new value again and again, if there is one."""
    for size, count in tried.items():
        new = [value for value, param in seen.items() if param == size]
        if len(new) >= min(count, _GROWING_VALUES) and not all(map(_is_flag_or_block, new)):
            return size
    return ""


def count_compiles(plan: DryRunPlan) -> list[Figure]:
    variants: defaultdict[_Kernel, set[str]] = defaultdict(set)
    # For each constexpr, the swept param that first gave it each of its values.
    values: defaultdict[tuple[str, str, str], dict[str, str]] = defaultdict(dict)
    tried: Counter[str] = Counter()  # the values of each size that the op accepted
    swept = ""

    def on_launch(phase: str, launch: bridge.DryLaunch) -> None:
        constants = launch.call.compile_time_arguments()
        if constants is not None and launch.specialization not in variants[phase, launch.name]:
            variants[phase, launch.name].add(launch.specialization)
            for constant, value in constants.items():
                values[phase, launch.name, constant].setdefault(value, swept)

    tracer = Tracer(plan, on_launch)
    many = len(tensors(tracer.trace().inputs)) > _MANY_TENSORS
    for swept, neighbour in _neighbours(plan, 1 if many else _MOST_NEIGHBOURS):
        with contextlib.suppress(Unsupported, KernelFault, *bridge.COMPILE_ERRORS):
            Tracer(neighbour, on_launch).trace()  # the op need not accept every size
            if not isinstance(plan.op.params[swept], tuple):  # Listed choices cannot grow.
                tried[swept] += 1

    figures = []
    guessed = any(traced.guessed for traced in tracer.passes.values())
    for phase in tracer.passes:
        parts = {name: len(keys) for (at, name), keys in variants.items() if at == phase}
        varying = [(key, seen) for key, seen in values.items() if key[0] == phase and len(seen) > 1]
        varying.sort(key=lambda item: -len(item[1]))
        growing = [(key, seen) for key, seen in varying if _size_followed(seen, tried)]
        figure = Figure(phase=phase, metric="compiles", value=sum(parts.values()), estimate=guessed)
        figures.append(replace(figure, parts=parts, detail=_detail(varying)))
        figures.append(
            replace(figure, metric="compile_growth", value=len(growing), detail=_detail(growing))
        )
    return figures


def _detail(constants: list[tuple[tuple[str, str, str], dict[str, str]]]) -> str:
    clauses = []
    for (_, kernel, constant), seen in constants[:2]:
        causes = Counter(filter(None, seen.values())).most_common(1)
        cause = f"as `{causes[0][0]}` changes" if causes else "within one call"
        clauses.append(f"the constexpr `{constant}` of {kernel} takes {len(seen)} values {cause}")
    return "; ".join(clauses)
