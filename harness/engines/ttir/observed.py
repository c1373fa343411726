"""Plan a kernel so that it shows each value of one program to a `ProgramObserver`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

import numpy as np

from kernelgauge.engines.core.addresses import Address
from kernelgauge.engines.core.observer import Computed, Frames
from kernelgauge.engines.ttir import audits
from kernelgauge.engines.ttir.flow import WRITES, Flow, mask_of
from kernelgauge.engines.ttir.ir import Block, Operation, Value
from kernelgauge.engines.ttir.machine import Effect, Frame, Routine, Segment
from kernelgauge.engines.ttir.planner import EffectBuilder, Planner
from kernelgauge.engines.ttir.values import spread_tile, take, unmark

_LOOPS: Final = ("scf.for", "scf.while")
# The compiler moves constants, and the branches of an `if` have shown its results already.
_NOT_SHOWN: Final = ("arith.constant", "scf.if", "scf.execute_region")


def _frames_of(op: Operation) -> Frames:
    return (op.source, *op.callers) if op.source else ()


def _tile(array: np.ndarray, value: Value) -> np.ndarray:
    """A copy, since a view would keep the values of the whole batch alive."""
    return np.array(spread_tile(array, value.type.shape)[0])


class _ProgramView:
    """The observed program among those of a batch."""

    def __init__(self, frame: Frame, rows: np.ndarray, slot_of: Mapping[Value, int]) -> None:
        self._frame, self._rows, self._slot_of = frame, rows, slot_of

    def _held(self, value: Value) -> tuple[Any, np.ndarray | None]:
        frame = self._frame
        return unmark(take(frame.slots[self._slot_of[value]], self._rows, len(frame.ids)))

    def _pointers(self, value: Value, held: Address) -> tuple[str, np.ndarray, np.ndarray]:
        """The argument that they point into, their offsets in it, and their addresses."""
        held, regions = held.expanded(), self._frame.machine.memory.regions
        bytes_in = _tile(held.offset, value) * held.unit
        if isinstance(held.origin, int):
            origins = np.full(bytes_in.shape, held.origin)
        else:
            origins = _tile(held.origin, value)
        bases = np.array([region.storage.buffer.address for region in regions])
        region = regions[int(origins.flat[0])]
        offsets = (bytes_in - region.low) // region.pointer.itemsize
        is_one = bool((origins == region.index).all())
        return region.name if is_one else "several tensors", offsets, bases[origins] + bytes_in

    def computed(self, value: Value, frames: Frames, operation: str) -> Computed:
        held, mark = self._held(value)
        undefined = None if mark is None else _tile(mark, value) != 0
        into = ""
        if isinstance(held, Address):
            into, values, _ = self._pointers(value, held)
        else:
            values = _tile(held, value)
        return Computed(frames, operation, np.asarray(values), "", into, undefined)

    def stored(self, op: Operation) -> Computed:
        pointers, mask = op.operands[0], mask_of(op)
        kept = _tile(self._held(mask)[0], mask) if mask else np.ones(pointers.type.shape, bool)
        *_, addresses = self._pointers(pointers, self._held(pointers)[0])
        written = op.operands[-1] if op.name == "tt.atomic_cas" else op.operands[1]
        shown = self.computed(written, _frames_of(op), "store")
        return replace(shown, undefined=~kept, stored_at=np.asarray(addresses)[kept])


class ObservingPlanner(Planner):
    def __init__(self, flow: Flow, effects: Mapping[str, EffectBuilder]) -> None:
        """An audit after each operation keeps its results from being skipped or overwritten."""
        self._used_at: dict[Value, set[Frames]] = defaultdict(set)
        self._loop_of: dict[Block, Operation] = {flow.entry.regions[0][0]: flow.entry}
        self._named_after: dict[Value, Value] = {}  # A loop's result has its variable's name.
        for op in flow.operations:
            is_end = op.name.endswith(("yield", "return", "condition", "br"))
            for value in op.operands:
                self._used_at[value].add(() if is_end else _frames_of(op))
            if op.name in _LOOPS:
                self._loop_of[op.regions[0][0]] = op
        super().__init__(flow, effects, splits_int32=False, audits_of=self._audits_and_report)

    def _audits_and_report(self, op: Operation) -> list[EffectBuilder]:
        is_shown = op.source and op.name not in _NOT_SHOWN and (op.results or op.name in WRITES)
        return [*audits.audits_of(op), *([self._report] if is_shown else [])]

    def _showing(self, op: Operation, values: Sequence[Value], operation: str) -> Effect:
        is_store = op.name in WRITES
        needed = [*values, *op.operands] if is_store else values
        slot_of = dict(zip(needed, self.slots_of(needed), strict=True))

        def show(frame: Frame) -> None:
            observer = frame.machine.options.observer  # The machine of a combiner has none.
            if observer is None or not len(rows := (frame.ids == observer.place).nonzero()[0]):
                return
            program = _ProgramView(frame, rows, slot_of)
            for value in values:
                shown = program.computed(value, _frames_of(op), operation)
                name = self._named_after.get(value, value).name.lstrip("%").partition("#")[0]
                observer.see(replace(shown, name=name, used_at=frozenset(self._used_at[value])))
            if is_store:
                observer.see(program.stored(op))

        return show

    def _report(self, op: Operation, _: Planner) -> Effect:
        if op.name not in _LOOPS:
            return self._showing(op, op.results, op.name.rpartition(".")[2])
        variables = op.regions[-1][0].arguments[-len(op.results) :]
        self._named_after |= dict(zip(op.results, variables, strict=True))
        return self._showing(op, op.results, "")

    def routine(self, block: Block) -> Routine:
        routine = super().routine(block)
        if block not in self._loop_of:
            return routine
        entering = Segment((), (), self._showing(self._loop_of[block], block.arguments, ""))
        return replace(routine, segments=(entering, *routine.segments))
