"""Prepares a kernel's IR for running: constants folded, values in slots, operations looked up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, NoReturn

import numpy as np

from kernelgauge.engines.core.arrays import spread
from kernelgauge.engines.ttir.flow import ACCESSES, Flow, branch_arguments, lines_of
from kernelgauge.engines.ttir.ir import Block, Operation, Region, Value
from kernelgauge.engines.ttir.machine import (
    Effect,
    Frame,
    Machine,
    Routine,
    Segment,
    Waiting,
    execute,
    finish,
)
from kernelgauge.engines.ttir.ops import BUILDERS
from kernelgauge.engines.ttir.ops.integers import DIVISIONS
from kernelgauge.engines.ttir.ops.reductions import WITH_COMBINER, Combiner
from kernelgauge.engines.ttir.steps import Step
from kernelgauge.engines.ttir.values import merge
from kernelgauge.model.errors import Unsupported

EffectBuilder = Callable[[Operation, "Planner"], Effect]
Body = Callable[[Frame, Sequence[Any]], Waiting]
"""Runs a region on arguments, and returns its results."""

# Launches run one after another, so these have nothing to do.
_IGNORED: Final = frozenset({"tt.grid_dependency_wait", "tt.grid_dependency_launch_dependents"})
_STEPS_PER_ACCESS: Final = 16  # what a load, store or atomic costs beside an addition
_SPLIT_DEPTH: Final = 4  # an unrolled loop makes long chains of sums
_IN_COMBINERS: Final = ("tt.call", "tt.assert", "llvm.intr.assume")
_ALIASES: Final = frozenset({"tt.broadcast"})


@dataclass(frozen=True)
class Plan:
    body: Body
    slots: list[Any]  # as a batch starts with them: constants filled in
    widest: int  # elements in the largest tensor of one program


class Planner:
    def __init__(
        self,
        flow: Flow,
        effects: Mapping[str, EffectBuilder],
        *,
        splits_int32: bool,
        wanted: set[Value] | None = None,
        audits_of: Callable[[Operation], Sequence[EffectBuilder]] = lambda op: (),
    ) -> None:
        """Prepare to plan a kernel. If `wanted` is given, only those values are computed.

        The terms of an int64 offset are added to the pointer one by one, so that their sum is never
        materialised. With `splits_int32` those of an int32 one are too, which then cannot wrap. An
        operation's audits run right after it, and may read its operands and results.
        """
        self._split = ("i32", "i64") if splits_int32 else ("i64",)
        self.flow = flow
        self.effects = effects
        self.wanted = wanted
        self.slots: list[Any] = []
        self._slot_of: dict[Value, int] = {}
        self._functions: dict[Operation, Body] = {}
        self._reads = {op: self._operands(op) for op in flow.operations}
        self._uses = Counter(
            value for op, reads in self._reads.items() if op.name not in _ALIASES for value in reads
        )
        self._audits = {op: found for op in flow.operations if (found := audits_of(op))}
        for op in self._audits:
            self._uses.update(map(_original, (*op.operands, *op.results)))
        for op in reversed(flow.operations):
            if op.name == "arith.addi" and not self._uses[op.results[0]]:
                self._uses.subtract(self._reads[op])

    def plan(self) -> Plan:
        sizes = (value.type.size for op in self.flow.operations for value in op.results)
        return Plan(self.function(self.flow.entry), self.slots, max(sizes, default=1))

    def slot(self, value: Value) -> int:
        if value not in self._slot_of and (value := _original(value)) not in self._slot_of:
            self._slot_of[value] = len(self.slots)
            self.slots.append(None)
        return self._slot_of[value]

    def slots_of(self, values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(map(self.slot, values))

    def pin(self, values: Iterable[Value]) -> tuple[int, ...]:
        """Reserve slots for values that are not yet planned, so that the slots are never reused."""
        return self.slots_of(values)

    def is_used(self, value: Value) -> bool:
        return self._uses[value] > 0

    def captured(self, op: Operation) -> tuple[int, ...]:
        """The slots that the regions of `op` read from outside, constants aside."""
        inner = list(op.walk())
        local = {value for nested in inner for value in nested.results}
        for nested in (op, *inner):
            local.update(
                value for region in nested.regions for block in region for value in block.arguments
            )
        used = {value for nested in inner for value in self._reads[nested]} - local
        return tuple(at for at in set(self.slots_of(used)) if self.slots[at] is None)

    def _operands(self, op: Operation) -> list[Value]:
        operands = [_original(value) for value in op.operands]
        if op.name == "tt.addptr" and operands[1].type.element in self._split:
            return [operands[0], *_terms(operands[1])]
        return operands

    def function(self, function: Operation) -> Body:
        if function not in self._functions:
            self._functions[function] = self.region(function.regions[0])
        return self._functions[function]

    def region(self, region: Region) -> Body:
        """Plan a region. Programs that diverge at a branch run in separate batches to its end."""
        routines = {block.label: self.routine(block) for block in region}
        first = routines[region[0].label]

        def run(frame: Frame, arguments: Sequence[Any], routine: Routine = first) -> Waiting:
            frame.assign(routine.arguments, arguments)
            outputs = yield from execute(routine, frame)
            end = routine.operations[-1]
            if not end.successors:
                return outputs
            targets = [routines[label] for label in end.successors]
            if end.name == "cf.br":
                return (yield from run(frame, outputs, targets[0]))
            if end.name != "cf.cond_br":
                raise Unsupported(f"the operation {end.name} is not modelled", end.source)
            cut = 1 + len(branch_arguments(end)[0])
            passed = (routine.outputs[1:cut], routine.outputs[cut:])
            sides = frame.machine.partition(outputs[0], frame, end)
            if isinstance(sides, bool):
                side = 0 if sides else 1
                return (
                    yield from run(frame, [frame.slots[at] for at in passed[side]], targets[side])
                )
            results = []
            for rows, slots, target in zip(sides, passed, targets, strict=True):
                part = frame.subset(rows, range(len(frame.slots)))
                results.append((yield from run(part, [part.slots[at] for at in slots], target)))
            return [merge(sides, parts, len(frame.ids)) for parts in zip(*results, strict=True)]

        return run

    def routine(self, block: Block) -> Routine:
        *ops, end = block.operations
        arguments = self.slots_of(block.arguments)
        segments: list[Segment] = []
        steps: list[Step] = []
        # The slot of a value that is used only in this block is reused after its last use. That
        # frees its array while the memory is still in the CPU's cache.
        uses_left: dict[Value, int] = {}
        vacant: list[int] = []
        for op, audit in self._schedule(ops):
            if audit is not None:
                segments.append(_segment(steps, audit(op, self)))
                steps = []
                continue
            operands = self._reads[op]
            reads = self.slots_of(operands)
            try:
                if op.name in self.effects:
                    segments.append(_segment(steps, self.effects[op.name](op, self)))
                    steps = []
                    continue
                function = self._function_of(op)
            except Unsupported as error:
                segments.append(_segment(steps, _refusal(op, error)))
                steps = []
                continue
            if self._fold(op, function, reads):
                continue
            for value in operands:
                if value in uses_left:
                    uses_left[value] -= 1
                    if not uses_left[value]:
                        vacant.append(self.slot(value))
            for value in op.results:
                if value not in self._slot_of:
                    uses_left[value] = self._uses[value]
                    if vacant:
                        self._slot_of[value] = vacant.pop()
            steps.append(Step(op, function, reads, self.slots_of(op.results)))
        if steps:
            segments.append(_segment(steps, None))
        inner = [
            nested for op in ops if op.name in WITH_COMBINER for nested in self.flow.inside(op)
        ]
        return Routine(
            arguments,
            tuple(segments),
            self.slots_of(end.operands),
            tuple(block.operations),
            lines_of([*block.operations, *inner]),
            1 + sum(_STEPS_PER_ACCESS if op.name in ACCESSES else 1 for op in ops),
            sum(value.type.size for op in ops for value in op.results),
        )

    def _schedule(
        self, ops: Iterable[Operation]
    ) -> Iterator[tuple[Operation, EffectBuilder | None]]:
        for op in ops:
            if self._is_needed(op):
                yield op, None
            for audit in self._audits.get(op, ()):
                yield op, audit

    def _is_needed(self, op: Operation) -> bool:
        if op.name in _IGNORED or op.name in _ALIASES:
            return False
        if op.name in self.effects or not op.results:
            return True
        if self.wanted is not None and self.wanted.isdisjoint(op.results):
            return False
        return op.name != "arith.addi" or self._uses[op.results[0]] > 0

    def _function_of(self, op: Operation) -> Callable[..., Any]:
        if op.name in WITH_COMBINER:
            if any(value.type.pointee for value in op.operands):
                raise Unsupported(f"{op.name} over pointers is not modelled")
            return WITH_COMBINER[op.name](op, self.combiner(op))
        if op.name not in BUILDERS:
            raise Unsupported(f"the operation {op.name} is not modelled")
        return BUILDERS[op.name](op)

    def _fold(self, op: Operation, function: Callable[..., Any], reads: tuple[int, ...]) -> bool:
        """Compute `op` now if it has only constants. What a rounding site does varies by run."""
        operands = [self.slots[at] for at in reads if self.slots[at] is not None]
        if len(operands) < len(reads) or "site" in op.attributes:
            return False
        if op.name in DIVISIONS and not operands[1].all():  # a constant cannot be marked
            return False
        with np.errstate(all="ignore"):
            results = function(*operands)
        for value, result in zip(
            op.results, results if len(op.results) > 1 else [results], strict=True
        ):
            self.slots[self.slot(value)] = result
        return True

    def combiner(self, op: Operation) -> Combiner:
        """Vectorise a region of scalar operations, by running each element as a program."""
        for inner in self.flow.inside(op):
            if inner.name in self.effects and not inner.regions and inner.name not in _IN_COMBINERS:
                raise Unsupported(f"{inner.name} inside {op.name} is not modelled")
        if self.captured(op):
            raise Unsupported(f"{op.name} with a function that reads outer values is not modelled")
        body, constants = self.region(op.regions[0]), self.slots

        def combiner(*xs: np.ndarray) -> list[np.ndarray]:
            shape, size = xs[0].shape, xs[0].size
            frame = Frame(Machine(self.flow.name), constants.copy(), np.zeros(size, np.int8))
            results = finish(body(frame, [x.reshape(size) for x in xs]))
            return [spread(result, (size,)).reshape(shape) for result in results]

        return combiner


def _original(value: Value) -> Value:
    while value.op is not None and value.op.name in _ALIASES:
        value = value.op.operands[0]
    return value


def _terms(value: Value, depth: int = _SPLIT_DEPTH) -> list[Value]:
    """The terms of a tile's sum."""
    op = value.op
    if op is None or op.name != "arith.addi" or not value.type.shape or not depth:
        return [value]
    return [term for operand in op.operands for term in _terms(_original(operand), depth - 1)]


def _segment(steps: list[Step], effect: Effect | None) -> Segment:
    return Segment(tuple(steps), tuple(step.bind() for step in steps), effect)


def _refusal(op: Operation, error: Unsupported) -> Effect:
    """An effect that raises Unsupported, so that an unmodelled op matters only if it is reached."""

    def refuse(frame: Frame) -> NoReturn:
        raise Unsupported(error.message, op.source)

    return refuse
