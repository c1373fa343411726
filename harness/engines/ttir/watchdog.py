"""Tells a loop that never ends from one that is merely long."""

import math
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from kernelgauge.engines.core.addresses import Address
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.machine import Frame
from kernelgauge.engines.ttir.planner import Planner
from kernelgauge.engines.ttir.values import unmark
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind

STEP_BUDGET: Final = 1_000_000
"""How long a `while` may run without getting closer to its end: a few seconds."""

MOST_TRIPS: Final = 1 << 26
"""A loop with more trips has a garbage or wrapped bound: even an empty one would take minutes."""

_GRACE: Final = 8  # trips before a loop is watched, so that short ones pay nothing
_LEAST_TRIPS: Final = 256  # however heavy its body, a loop gets this many


@dataclass(frozen=True)
class LoopFacts:
    op: Operation
    deciding: tuple[int, ...]  # which of the carried values the condition depends on
    reads_memory: bool  # whether it also depends on a load in the loop
    waits: bool  # whether another program may be what ends the loop
    comparisons: tuple[tuple[int, ...], ...]  # slots of the pairs that the condition compares


def loop_facts(op: Operation, planner: Planner) -> LoopFacts:
    """Analyse a `while`. Call this before its regions are planned, since it pins their values."""
    before, flow = op.regions[0][0], planner.flow
    body = list(flow.inside(op))
    upstream = flow.upstream(before.operations[-1].operands[:1])
    deciding = [inner for inner in body if not upstream.isdisjoint(inner.results)]
    compares = [inner for inner in deciding if inner.name in ("arith.cmpi", "arith.cmpf")]
    return LoopFacts(
        op,
        tuple(at for at, value in enumerate(before.arguments) if value in upstream),
        any(inner in flow.accesses for inner in deciding),
        not flow.signals.isdisjoint(deciding),
        tuple(planner.pin(compare.operands) for compare in compares),
    )


def _contents(value: Any) -> bytes:
    value, _ = unmark(value)
    if isinstance(value, Address):
        return np.asarray(value.origin).tobytes() + value.offset.tobytes()
    return value.tobytes()


class Watchdog:
    """Watches one execution of a `while`."""

    def __init__(self, facts: LoopFacts, frame: Frame) -> None:
        self._facts = facts
        self.trips = 0
        self._spent = 0
        self._warned = False
        self.resumed_at = frame.machine.work
        self._previous: tuple[object, ...] = (None, None)
        self._checkpoint: tuple[object, ...] = ()  # the state at the last power of two of trips
        self._gaps: tuple[int, list[float]] = (0, [])

    def another_trip(self, frame: Frame, carried: list[Any]) -> bool:
        """Raise if the loop will not end. Return whether nothing changed since the last trip."""
        facts, machine = self._facts, frame.machine
        self.trips += 1
        if self.trips < _GRACE and not facts.waits:
            return False
        values = [len(frame.ids), *(_contents(carried[at]) for at in facts.deciding)]
        state = (values, machine.version if facts.reads_memory else 0)
        previous, self._previous = self._previous, state
        if state == self._checkpoint and not facts.waits:
            raise self._fault(frame, "repeats with nothing changed")
        if self.trips.bit_count() == 1:
            self._checkpoint = state
        if self.trips == _GRACE:
            self._gaps = (self.trips, self._measure(frame))

        work, self.resumed_at = machine.work - self.resumed_at, machine.work
        if facts.waits:
            machine.waiting_work += work
            overdue = machine.waiting_work > STEP_BUDGET and self.trips > 2 * _GRACE
        else:
            self._spent += work
            overdue = self._spent > STEP_BUDGET and self.trips > _LEAST_TRIPS
        if overdue:
            walks = facts.reads_memory and not facts.waits and values != previous[0]
            if self._is_closing_in(frame) or (walks and self._may_be_walking(frame)):
                self._spent = machine.waiting_work = 0
            elif facts.waits and not self._warned:
                self._warned = True  # give every other program one more turn to make progress
            else:
                raise self._fault(frame, f"is no closer to its end after {self.trips:,} trips")
        else:
            self._warned = False
        return state == previous

    def _measure(self, frame: Frame) -> list[float]:
        """How far apart the two sides of each comparison are."""
        gaps = []
        for pair in self._facts.comparisons:
            a, b = (unmark(frame.slots[at])[0] for at in pair)
            comparable = (
                a is not None and b is not None and (len(a) == len(b) or 1 in (len(a), len(b)))
            )
            gaps.append(np.abs(a.astype(float) - b.astype(float)).max() if comparable else math.nan)
        return gaps

    def _is_closing_in(self, frame: Frame) -> bool:
        (then, before), now = self._gaps, self._measure(frame)
        self._gaps = (self.trips, now)
        return any(
            new < old and new / (old - new) * (self.trips - then) < MOST_TRIPS - self.trips
            for old, new in zip(before, now, strict=True)
        )

    def _may_be_walking(self, frame: Frame) -> bool:
        """Whether the loop may be a search through memory, which can visit every element once."""
        regions = frame.machine.memory.regions
        return self.trips <= max(math.prod(region.pointer.shape) for region in regions)

    def _fault(self, frame: Frame, why: str) -> KernelFault:
        what = f"never ends: its loop {why}"
        return frame.machine.fault(Kind.HANG, self._facts.op, frame.ids[0], what)
