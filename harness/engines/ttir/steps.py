"""An operation that only computes, prepared for running on a batch's slots."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

from kernelgauge.engines.ttir.ir import Operation


@dataclass(frozen=True, slots=True)
class Step:
    """An operation that only computes."""

    op: Operation
    function: Callable[..., Any]
    reads: tuple[int, ...]  # slots
    writes: tuple[int, ...]

    def bind(self) -> Callable[[list[Any]], None]:
        """The quickest way to run the step on a frame's slots."""
        if len(self.writes) > 1:
            return MethodType(_several_results, self)
        return MethodType({1: _unary, 2: _binary}.get(len(self.reads), _variadic), self)


def _unary(step: Step, slots: list[Any]) -> None:
    slots[step.writes[0]] = step.function(slots[step.reads[0]])


def _binary(step: Step, slots: list[Any]) -> None:
    a, b = step.reads
    slots[step.writes[0]] = step.function(slots[a], slots[b])


def _variadic(step: Step, slots: list[Any]) -> None:
    slots[step.writes[0]] = step.function(*[slots[at] for at in step.reads])


def _several_results(step: Step, slots: list[Any]) -> None:
    results = step.function(*[slots[at] for at in step.reads])
    for at, value in zip(step.writes, results, strict=True):
        slots[at] = value
