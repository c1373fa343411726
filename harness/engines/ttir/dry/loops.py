"""Loops as a survey runs them: a few trips of a long one stand for the rest."""

from typing import Any, Final

import numpy as np

from kernelgauge.engines.core.addresses import Address
from kernelgauge.engines.core.sampling import ends, strata
from kernelgauge.engines.ttir.control import CountedLoop, WhileLoop
from kernelgauge.engines.ttir.dry.machine import UNKNOWN, SurveyMachine, machine_of
from kernelgauge.engines.ttir.dtypes import FLOATS
from kernelgauge.engines.ttir.flow import ACCESSES, steering
from kernelgauge.engines.ttir.ir import Operation, Value
from kernelgauge.engines.ttir.machine import Frame, Waiting, execute
from kernelgauge.engines.ttir.planner import Planner
from kernelgauge.engines.ttir.values import Marked, merge, rank, take, unmark, with_mark

_ALL_TRIPS: Final = 32  # a loop this short runs in full: a row of 128k in blocks of 4096
_SAMPLED_TRIPS: Final = 8
_OUTER_TRIPS: Final = 4  # of a loop with loops inside
_STEP_BUDGET: Final = 20_000  # for loops that cannot be sampled: about a quarter of a second


class SampledLoop(CountedLoop):
    """A `for` loop of which only a sample of the trips is run.

    It can skip to any trip if each carried value that is needed grows by a fixed amount a trip,
    or is a float from memory, such as a running maximum, which is unknown at every trip.
    """

    def __init__(self, op: Operation, planner: Planner) -> None:
        super().__init__(op, planner)
        flow, block = planner.flow, op.regions[0][0]
        inner = list(flow.inside(op))
        self._local = {value for nested in inner for value in nested.results}
        self._local |= {
            value
            for nested in inner
            for region in nested.regions
            for part in region
            for value in part.arguments
        }
        self._varying = set(block.arguments)
        self._flow = flow
        carried = block.operations[-1].operands
        self.wanted = [value in (planner.wanted or ()) for value in block.arguments[1:]]
        self.loaded = [
            wanted and self._is_loaded_float(value)
            for value, wanted in zip(carried, self.wanted, strict=True)
        ]
        self.can_jump = all(
            loaded or self._grows_evenly(start, value)
            for start, value, wanted, loaded in zip(
                block.arguments[1:], carried, self.wanted, self.loaded, strict=True
            )
            if wanted
        )
        self.trips_differ = not self._varying.isdisjoint(flow.upstream(steering(inner)))
        nests = any(nested.name in ("scf.for", "scf.while") for nested in inner)
        self.samples = _OUTER_TRIPS if nests else _SAMPLED_TRIPS
        self.short = 2 * _OUTER_TRIPS if nests else _ALL_TRIPS

    def _is_fixed(self, value: Value) -> bool:
        inputs = self._flow.upstream([value], self._local.__contains__)
        return self._varying.isdisjoint(inputs)

    def _is_loaded_float(self, value: Value) -> bool:
        if value.type.element not in FLOATS:
            return False
        inputs = self._flow.upstream([value], self._local.__contains__) & self._local
        return any(source.op is not None and source.op.name in ACCESSES for source in inputs)

    def _grows_evenly(self, start: Value, value: Value) -> bool:
        while value is not start:
            op = value.op
            if op is None or op.name not in ("arith.addi", "arith.subi", "tt.addptr"):
                return False
            value, amount = op.operands
            if op.name == "arith.addi" and self._is_fixed(value):
                value, amount = amount, value
            if not self._is_fixed(amount):
                return False
        return True

    def __call__(self, frame: Frame) -> Waiting:
        machine = machine_of(frame)
        first, step, trips = self.trips(frame)
        if any(type(frame.slots[at]) is Marked for at in self.bounds):
            return self._run_unknown(frame)
        if step.min() <= 0:
            self.require_end(frame, trips)
        if machine.ends_only and self.can_jump and trips.max() > 2:
            return self._jump(frame, first, step, trips)
        out_of_time = machine.work > _STEP_BUDGET
        if trips.max() <= (self.samples if out_of_time else self.short):
            return self.run(frame, first, step, trips)
        if self.can_jump:
            machine.estimated |= self.trips_differ
            return self._jump(frame, first, step, trips)
        return self._run_start(frame, first, step, trips)

    def _run_unknown(self, frame: Frame) -> Waiting:
        """One trip, with a counter that could be anything."""
        machine_of(frame).trips_guessed = True
        counter = Marked(np.zeros(1, self.dtype), np.full(1, UNKNOWN))
        frame.assign(
            self.body.arguments, [counter, *(_unknown(frame.slots[at]) for at in self.initial)]
        )
        frame.assign(self.results, (yield from execute(self.body, frame)))

    def _run_start(
        self, frame: Frame, first: np.ndarray, step: np.ndarray, trips: np.ndarray
    ) -> Waiting:
        """Run as many of the first trips as the budget allows, weighted to represent them all."""
        machine = machine_of(frame)
        steps = sum(len(segment.steps) + 1 for segment in self.body.segments)
        affordable = np.minimum(trips, max(self.samples, (_STEP_BUDGET - machine.work) // steps))
        if (affordable < trips).any():
            machine.give_up_on(self.op, "this loop is too long to follow")
            machine.guessed = True
        rows, weights = machine.ids.searchsorted(frame.ids), machine.weights_of(frame)
        machine.weights[rows] = weights * trips / np.maximum(affordable, 1)
        yield from self.run(frame, first, step, affordable)
        machine.weights[rows] = weights

    def _jump(
        self, frame: Frame, first: np.ndarray, step: np.ndarray, trips: np.ndarray
    ) -> Waiting:
        machine, size = machine_of(frame), len(frame.ids)
        if not trips.all():
            sides = trips.nonzero()[0], (trips == 0).nonzero()[0]
            part = frame.subset(sides[0], (*self.live, *self.initial))
            yield from self._jump(part, *(take(x, sides[0], size) for x in (first, step, trips)))
            skipped = [take(frame.slots[at], sides[1], size) for at in self.initial]
            results = zip((part.slots[at] for at in self.results), skipped, strict=True)
            frame.assign(self.results, [merge(sides, pair, size) for pair in results])
            return
        rows, weights = machine.ids.searchsorted(frame.ids), machine.weights_of(frame)
        starts = [
            frame.slots[at] if wanted else None
            for at, wanted in zip(self.initial, self.wanted, strict=True)
        ]
        frame.assign(self.body.arguments, [first.astype(self.dtype), *starts])
        seconds = yield from execute(self.body, frame)

        def after(done: np.ndarray) -> list[Any]:
            return [
                _unknown(second) if loaded else self._extrapolate(machine, start, second, done)
                for start, second, loaded in zip(starts, seconds, self.loaded, strict=True)
            ]

        indices, shares = ends(trips) if machine.ends_only else strata(trips, self.samples)
        for index, share in zip(indices[1:], shares[1:], strict=True):
            machine.weights[rows] = weights * share
            frame.assign(
                self.body.arguments, [(first + index * step).astype(self.dtype), *after(index)]
            )
            yield from execute(self.body, frame)
        machine.weights[rows] = weights
        frame.assign(self.results, after(trips))

    def _extrapolate(
        self, machine: SurveyMachine, start: Any, second: Any, done: np.ndarray
    ) -> Any:
        if start is None:
            return None
        (start, _), (second, mark) = unmark(start), unmark(second)
        if isinstance(start, Address):
            if start.lane != second.lane:
                start, second = start.expanded(), second.expanded()
            done = done.reshape((-1,) + (1,) * (start.offset.ndim - 1))
            offset = start.offset + done * (second.offset - start.offset)
            return with_mark(
                Address(start.origin, offset, start.unit, start.lane, start.width), mark
            )
        wide = start + done.reshape((-1,) + (1,) * (start.ndim - 1)) * (second - start)
        if start.dtype != np.int32:
            return with_mark(wide.astype(start.dtype), mark)
        return machine.narrowed(self.op, wide, wide.astype(np.int32), mark)


def _unknown(value: Any) -> Any:
    value, mark = unmark(value)
    if value is None:
        return None
    return Marked(
        value, np.full((1,) * rank(value), UNKNOWN) if mark is None else np.maximum(mark, UNKNOWN)
    )


class BoundedWhile(WhileLoop):
    def gives_up(self, frame: Frame, trips: int) -> bool:
        machine = machine_of(frame)
        # A survey performs no stores, so a loop that waits for another program would never end.
        if (machine.work > _STEP_BUDGET and trips >= _ALL_TRIPS) or (self.facts.waits and trips):
            machine.give_up_on(self.op, "this loop is too long to follow")
            machine.guessed = machine.trips_guessed = True
            return True
        return False
