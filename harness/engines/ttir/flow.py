"""What depends on what in a kernel, worked out once from its IR."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Final

from kernelgauge.engines.ttir.ir import Block, Module, Operation, Value
from kernelgauge.model.findings import SourceLine

ATOMICS: Final = frozenset(
    {"tt.atomic_rmw", "tt.atomic_cas", "tt.atomic_load", "tt.atomic_store", "tt.atomic_poll"}
)
WRITES: Final = frozenset({"tt.store", "tt.atomic_rmw", "tt.atomic_cas", "tt.atomic_store"})
ACCESSES: Final = ATOMICS | {"tt.load", "tt.store"}
_MASK_POSITION: Final = {
    "tt.load": 1,
    "tt.atomic_load": 1,
    "tt.store": 2,
    "tt.atomic_store": 2,
    "tt.atomic_rmw": 2,
}
_CONDITIONS: Final = {"scf.if": 1, "scf.condition": 1, "cf.cond_br": 1, "scf.for": 3}
_UNPLACED: Final = frozenset({"arith.constant", "ub.poison", "tt.func", "scf.yield", "cf.br"})
_RELAXED, _ACQUIRE, _RELEASE = 1, 2, 3  # of Triton's MemSemantic

ANY_MEMORY: Final = -1
"""In a set of parameter positions: any memory that a pointer cast from an integer can reach."""


def mask_of(op: Operation) -> Value | None:
    position = _MASK_POSITION.get(op.name, len(op.operands))
    return op.operands[position] if position < len(op.operands) else None


def is_fence(op: Operation) -> bool:
    return bool(re.search(r"\b(fence|membar)\.", op.attributes.get("asm_string", "")))


def lines_of(ops: Iterable[Operation]) -> frozenset[SourceLine]:
    """The source lines of `ops`, without those of constants and terminators.

    The compiler shares and moves constants, and gives a terminator the first line of its region.
    """
    return frozenset(op.source for op in ops if op.source and op.name not in _UNPLACED)


def branch_arguments(op: Operation) -> list[list[Value]]:
    """What a `cf` terminator passes to each of its successors."""
    return op.operand_groups()[1:] if op.name == "cf.cond_br" else [op.operands]


def steering(ops: Iterable[Operation]) -> Iterator[Value]:
    """The conditions, loop bounds and masks among `ops`: what decides whether something happens."""
    for op in ops:
        yield from op.operands[: _CONDITIONS.get(op.name, 0)]
        if mask := mask_of(op):
            yield mask


class Flow:
    """The graph from each value to those it is computed from, through regions and calls too."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.entry = module.entry
        self.name: str = self.entry.attributes["sym_name"]
        self.parameters = self.entry.regions[0][0].arguments
        self.operations = list(dict.fromkeys(self.inside(self.entry)))
        self._sources: dict[Value, list[Value]] = defaultdict(list)
        for op in (self.entry, *self.operations):
            self._connect(op)
        self.accesses = [op for op in self.operations if op.name in ACCESSES]

    def callee(self, call: Operation) -> Operation:
        return self.module.functions[call.attributes["callee"]]

    def inside(self, outer: Operation) -> Iterator[Operation]:
        """The operations nested in `outer`, and the functions that they call with their bodies."""
        for op in outer.walk():
            yield op
            if op.name == "tt.call":
                yield self.callee(op)
                yield from self.inside(self.callee(op))

    def ways(self, branch: Operation) -> list[list[Operation]]:
        """The operations on each side of a branch or a `while`: where it holds, and where not."""
        if branch.name == "scf.while":
            return [branch.regions[1][0].operations, []]
        if branch.regions:
            return [region[0].operations if region else [] for region in branch.regions]
        regions = (region for op in (self.entry, *self.operations) for region in op.regions)
        home = next(
            region for region in regions if any(branch in block.operations for block in region)
        )
        blocks, reach = {block.label: block for block in home}, []
        for label in branch.successors:
            labels = [label]
            for found in labels:
                labels += set(blocks[found].operations[-1].successors) - set(labels)
            reach.append(set(labels))
        common = set.intersection(*reach)
        return [[op for label in way - common for op in blocks[label].operations] for way in reach]

    def _link(self, targets: list[Value], sources: list[Value], *shared: Value) -> None:
        for target, source in zip(targets, sources, strict=True):
            self._sources[target] += [source, *shared]

    def _connect(self, op: Operation) -> None:
        bodies = [region[0] for region in op.regions if region]
        if op.name == "scf.for":
            (induction, *carried), bounds = bodies[0].arguments, op.operands[:3]
            self._sources[induction] += bounds
            self._link(carried, op.operands[3:])
            self._link(carried, bodies[0].operations[-1].operands)
            self._link(op.results, carried, *bounds)
        elif op.name == "scf.if":
            for body in bodies:
                self._link(op.results, body.operations[-1].operands, op.operands[0])
        elif op.name == "scf.while":
            before, after = bodies
            condition, *forwarded = before.operations[-1].operands
            self._link(before.arguments, op.operands)
            self._link(before.arguments, after.operations[-1].operands)
            self._link(after.arguments, forwarded)
            self._link(op.results, forwarded, condition)
        elif op.name == "tt.call":
            blocks = self.callee(op).regions[0]
            self._link(blocks[0].arguments, op.operands)
            self._connect_exits(op, blocks)
        elif op.name == "scf.execute_region":
            self._connect_exits(op, op.regions[0])
        else:
            captured = [value for inner in op.walk() for value in inner.operands] if bodies else []
            for result in op.results:
                self._sources[result] += op.operands + captured
        for region in op.regions:
            self._connect_branches(region)

    def _connect_exits(self, op: Operation, blocks: list[Block]) -> None:
        ends = [block.operations[-1] for block in blocks]
        for end in ends:
            if not end.successors:
                self._link(op.results, end.operands, *steering(ends))

    def _connect_branches(self, blocks: list[Block]) -> None:
        by_label = {block.label: block for block in blocks}
        ends = [block.operations[-1] for block in blocks]
        for end in ends:
            if end.name in ("cf.br", "cf.cond_br"):
                for label, passed in zip(end.successors, branch_arguments(end), strict=True):
                    self._link(by_label[label].arguments, passed, *steering(ends))

    def sources(self, value: Value) -> list[Value]:
        """The values that `value` is computed from directly."""
        return self._sources.get(value, [])

    def upstream(
        self, values: Iterable[Value], through: Callable[[Value], bool] = lambda value: True
    ) -> set[Value]:
        """`values` and all that they depend on, following only values that `through` accepts."""
        found = set(values)
        waiting = list(found)
        while waiting:
            value = waiting.pop()
            if through(value):
                fresh = set(self._sources.get(value, ())) - found
                found |= fresh
                waiting += fresh
        return found

    def pointed_to(self, accesses: Iterable[Operation]) -> frozenset[int]:
        """The parameters that the accesses may go through: all, if an address was an integer."""
        pointers = self.upstream(
            (op.operands[0] for op in accesses), lambda value: bool(value.type.pointee)
        )
        if any(value.op and value.op.name == "tt.int_to_ptr" for value in pointers):
            return frozenset([*range(len(self.parameters)), ANY_MEMORY])
        return frozenset(at for at, value in enumerate(self.parameters) if value in pointers)

    @cached_property
    def repeated(self) -> frozenset[Operation]:
        """The operations that one program may run more than once."""
        loops = (op for op in self.operations if op.name in ("scf.for", "scf.while", "tt.call"))
        return frozenset(op for loop in loops for op in self.inside(loop))

    def orders(self, atomic: Operation) -> tuple[bool, bool]:
        """Whether an atomic acquires, and whether it releases. With a fence, each does both."""
        semantic = atomic.attributes["sem"]
        if any(is_fence(op) for op in self.operations):
            return True, True
        return semantic not in (_RELAXED, _RELEASE), semantic not in (_RELAXED, _ACQUIRE)

    @cached_property
    def signals(self) -> frozenset[Operation]:
        """The accesses by which one program may wait for another, or learn how far it has come."""
        deciding = {value.op for value in self.upstream(steering(self.operations))}
        found = {
            op
            for op in self.accesses
            if op.name == "tt.atomic_poll"
            or (op in deciding and (op.name in ATOMICS or op.attributes.get("isVolatile")))
        }
        for loop in self.operations:
            if loop.name == "scf.while":
                found |= self._polls(loop)
        return frozenset(found)

    def _polls(self, loop: Operation) -> set[Operation]:
        """The plain loads that a `while` spins on.

        Each reads a scalar at a fixed address that the kernel may write, and decides the condition
        of a loop that has no store of its own.
        """
        body = set(self.inside(loop))
        carried = {value for region in loop.regions for value in region[0].arguments}
        deciding = self.upstream(loop.regions[0][0].operations[-1].operands[:1])
        written = self.pointed_to(op for op in self.accesses if op.name in WRITES)
        return {
            op
            for op in body
            if op.name == "tt.load"
            and op.results[0] in deciding
            and not op.results[0].type.shape
            and not carried & self.upstream(op.operands[:1])
            and self.pointed_to([op]) & written
            and not any(inner.name == "tt.store" for inner in body)
        }
