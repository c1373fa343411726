"""An operation that only computes, prepared for running on a batch's slots."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelgauge.ttir import Operation


@dataclass(frozen=True, slots=True)
class Step:
    """An operation that only computes."""

    op: Operation
    function: Callable[..., Any]
    reads: tuple[int, ...]  # slots
    writes: tuple[int, ...]

    def bind(self) -> Callable[[list[Any]], None]:
        """The quickest way to run the step on a frame's slots."""
        function, reads, writes = self.function, self.reads, self.writes
        out, a, b = writes[0], reads[0], reads[-1]

        def unary(slots: list[Any]) -> None:
            slots[out] = function(slots[a])

        def binary(slots: list[Any]) -> None:
            slots[out] = function(slots[a], slots[b])

        def variadic(slots: list[Any]) -> None:
            slots[out] = function(*[slots[at] for at in reads])

        def several_results(slots: list[Any]) -> None:
            for at, value in zip(writes, function(*[slots[at] for at in reads]), strict=True):
                slots[at] = value

        if len(writes) > 1:
            return several_results
        return {1: unary, 2: binary}.get(len(reads), variadic)
