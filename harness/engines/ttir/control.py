"""Branches, loops and calls. Programs stay in one batch for as long as they agree."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelgauge.engines.core.numerics import bits
from kernelgauge.engines.ttir.dtypes import dtype_of
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.machine import Effect, Frame, Routine, Waiting, execute
from kernelgauge.engines.ttir.planner import EffectBuilder, Planner
from kernelgauge.engines.ttir.values import merge, take
from kernelgauge.engines.ttir.watchdog import MOST_TRIPS, Watchdog, loop_facts
from kernelgauge.model.findings import Kind


class LoopExits:
    """The programs that have left a loop, with the values that they left it with."""

    def __init__(self, frame: Frame, live: Sequence[int]) -> None:
        self.frame = frame  # the programs that are still in the loop
        self._live = live
        self._size = len(frame.ids)
        self._inside = np.arange(self._size)
        self._rows: list[np.ndarray] = []
        self._values: list[list[Any]] = []

    def part(self, staying: np.ndarray, leaving: np.ndarray, values: list[Any]) -> list[Any]:
        """Set some programs aside, and return the values of the others."""
        size = len(self._inside)
        self._rows.append(self._inside[leaving])
        self._values.append([take(value, leaving, size) for value in values])
        self._inside = self._inside[staying]
        self.frame = self.frame.subset(staying, self._live)
        return [take(value, staying, size) for value in values]

    def reunite(self, values: list[Any]) -> list[Any]:
        rows = [*self._rows, self._inside]
        return [merge(rows, parts, self._size) for parts in zip(*self._values, values, strict=True)]


def _if(op: Operation, planner: Planner) -> Effect:
    condition, results = planner.slot(op.operands[0]), planner.slots_of(op.results)
    branches = [planner.routine(region[0]) if region else None for region in op.regions]
    live = planner.captured(op)

    def branch(frame: Frame) -> Waiting:
        sides = frame.machine.partition(frame.slots[condition], frame, op)
        if isinstance(sides, bool):
            if routine := branches[0 if sides else 1]:
                frame.assign(results, (yield from execute(routine, frame)))
            return
        outputs = []
        for rows, routine in zip(sides, branches, strict=True):
            if routine:
                outputs.append((yield from execute(routine, frame.subset(rows, live))))
        size = len(frame.ids)
        frame.assign(results, [merge(sides, parts, size) for parts in zip(*outputs, strict=True)])

    return branch


class CountedLoop:
    """An `scf.for`."""

    def __init__(self, op: Operation, planner: Planner) -> None:
        self.op = op
        self.bounds = planner.slots_of(op.operands[:3])
        self.initial = planner.slots_of(op.operands[3:])
        self.results = planner.slots_of(op.results)
        self.body: Routine = planner.routine(op.regions[0][0])
        self.live = planner.captured(op)
        self.dtype = dtype_of(op.operands[0].type.element)

    def trips(self, frame: Frame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first value of the counter, its step and the number of trips, in int64."""
        machine = frame.machine
        bounds = [
            machine.trusted(frame.slots[at], frame, self.op, "a loop's bound") for at in self.bounds
        ]
        if self.op.attributes.get("unsignedCmp"):
            bounds = [bits(bound) for bound in bounds]
        first, end, step = (bound.astype(np.int64) for bound in bounds)
        trips = np.where(step > 0, (end - first - 1) // step + 1, MOST_TRIPS + 1) * (first < end)
        return first, step, trips

    def require_end(self, frame: Frame, trips: np.ndarray) -> None:
        if trips.max() > MOST_TRIPS:
            what = f"never ends: its loop steps the wrong way, or has over {MOST_TRIPS:,} trips"
            raise frame.machine.fault(Kind.HANG, self.op, frame.ids[trips.argmax()], what)

    def run(self, frame: Frame, first: np.ndarray, step: np.ndarray, trips: np.ndarray) -> Waiting:
        body, carried = self.body, [frame.slots[at] for at in self.initial]
        counter, step = first.astype(self.dtype), step.astype(self.dtype)
        *early, last = sorted(set(trips.tolist()))
        exits, inner, done = LoopExits(frame, self.live) if early else None, frame, 0
        for stop in (*early, last):
            for _ in range(stop - done):
                inner.assign(body.arguments, (counter, *carried))
                carried = yield from execute(body, inner)
                counter = counter + step
            done = stop
            if exits is not None and stop != last:
                staying, size = (trips > stop).nonzero()[0], len(trips)
                carried = exits.part(staying, (trips == stop).nonzero()[0], carried)
                counter, step, trips = (take(x, staying, size) for x in (counter, step, trips))
                inner = exits.frame
        frame.assign(self.results, exits.reunite(carried) if exits else carried)

    def __call__(self, frame: Frame) -> Waiting:
        first, step, trips = self.trips(frame)
        self.require_end(frame, trips)
        return self.run(frame, first, step, trips)


class WhileLoop:
    """An `scf.while`."""

    def __init__(self, op: Operation, planner: Planner) -> None:
        self.op = op
        self.initial, self.results = planner.slots_of(op.operands), planner.slots_of(op.results)
        self.facts = loop_facts(op, planner)
        self.before, self.after = (planner.routine(region[0]) for region in op.regions)
        self.live = planner.captured(op)

    def __call__(self, frame: Frame) -> Waiting:
        machine, watchdog = frame.machine, Watchdog(self.facts, frame)
        exits, carried = LoopExits(frame, self.live), [frame.slots[at] for at in self.initial]
        while True:
            exits.frame.assign(self.before.arguments, carried)
            condition, *forwarded = yield from execute(self.before, exits.frame)
            sides = machine.partition(condition, exits.frame, self.op)
            if sides is False or self.gives_up(frame, watchdog.trips):
                break
            if sides is not True:
                forwarded = exits.part(sides[0], sides[1], forwarded)
            exits.frame.assign(self.after.arguments, forwarded)
            carried = yield from execute(self.after, exits.frame)
            idle = watchdog.another_trip(exits.frame, carried)
            if self.facts.waits:
                machine.waiting_at = self.op
                yield idle
                watchdog.resumed_at = machine.work
        if self.facts.waits:
            machine.waiting_work = 0
        frame.assign(self.results, exits.reunite(forwarded))

    def gives_up(self, frame: Frame, trips: int) -> bool:
        """Whether to leave although the condition holds. A real launch never does."""
        return False


def _call(op: Operation, planner: Planner) -> Effect:
    operands, results = planner.slots_of(op.operands), planner.slots_of(op.results)
    body = (
        planner.region(op.regions[0]) if op.regions else planner.function(planner.flow.callee(op))
    )

    def call(frame: Frame) -> Waiting:
        frame.assign(results, (yield from body(frame, [frame.slots[at] for at in operands])))

    return call


EFFECTS: dict[str, EffectBuilder] = {
    "scf.if": _if,
    "scf.for": CountedLoop,
    "scf.while": WhileLoop,
    "scf.execute_region": _call,
    "tt.call": _call,
}
