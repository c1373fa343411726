"""The pairs of accesses that could race inside one program, as far as the IR alone tells."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from kernelgauge.engines.core.races import CONFLICTS, Use
from kernelgauge.engines.ttir.flow import ANY_MEMORY, ATOMICS, Flow
from kernelgauge.engines.ttir.ir import Operation, Value

_STEERING = ("scf.if", "scf.for", "scf.condition", "cf.cond_br")


def use_of(op: Operation) -> Use:
    return Use.ATOMIC if op.name in ATOMICS else Use.READ if op.name == "tt.load" else Use.WRITE


class Pairs:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.position = {op: at for at, op in enumerate(flow.operations)}
        self._targets = {op: flow.pointed_to([op]) for op in flow.accesses}
        self._inputs: dict[Operation, set[Value]] = {}
        self._followed: dict[frozenset[int], set[Operation]] = {}
        self._spreading: dict[Operation, bool] = {}
        self._earlier: dict[frozenset[int], dict[Operation, list[Operation]]] = {}

    def earlier(self, parameters: frozenset[int]) -> dict[Operation, list[Operation]]:
        """For each access to a storage behind `parameters`, those that it could race with."""
        if parameters not in self._earlier:
            reach = parameters | {ANY_MEMORY}
            ops = [op for op, targets in self._targets.items() if targets & reach]
            found = {op: [other for other in ops if self._could_race(other, op)] for op in ops}
            self._earlier[parameters] = {op: others for op, others in found.items() if others}
        return self._earlier[parameters]

    def followed(self, parameters: frozenset[int]) -> set[Operation]:
        """The accesses to such a storage that a later one could race with."""
        if parameters not in self._followed:
            self._followed[parameters] = set().union(*self.earlier(parameters).values())
        return self._followed[parameters]

    def _could_race(self, first: Operation, second: Operation) -> bool:
        if use_of(first) not in CONFLICTS[use_of(second)]:
            return False
        if self.position[first] >= self.position[second] and second not in self.flow.repeated:
            return False
        return not (first.operands[0] is second.operands[0] and self.is_update(first, second))

    def is_update(self, load: Operation, store: Operation) -> bool:
        """Whether a store to the very places of a load must wait for that load.

        It must if it needs the loaded values. A scalar that every thread loads and one thread
        stores is usually safe too.
        """
        if (
            use_of(load) is not Use.READ
            or load.operands[0].type.shape != store.operands[0].type.shape
        ):
            return False
        if store not in self._inputs:
            self._inputs[store] = self.flow.upstream(store.operands[1:2])
        return load.results[0] in self._inputs[store] or not load.results[0].type.shape

    @cached_property
    def _users(self) -> dict[Value, list[Value]]:
        users = defaultdict(list)
        for value in self.flow.upstream(
            operand for op in self.flow.operations for operand in op.operands
        ):
            for source in self.flow.sources(value):
                users[source].append(value)
        return users

    def _downstream(self, value: Value) -> Iterable[Value]:
        found, seen = [value], {value}
        for reached in found:  # The list grows as it is walked.
            fresh = set(self._users[reached]) - seen
            found += fresh
            seen |= fresh
        return found

    def spreads(self, load: Operation) -> bool:
        """Whether it matters what each thread read, where several threads load one element."""
        if load not in self._spreading:
            self._spreading[load] = self._spreads(load)
        return self._spreading[load]

    def _spreads(self, load: Operation) -> bool:
        size = load.results[0].type.size
        deciding = {
            value
            for op in self.flow.operations
            if op.name in _STEERING
            for value in op.operands[: 3 if op.name == "scf.for" else 1]
        }
        reached = self._downstream(load.results[0])
        return any(value.type.size > size or value in deciding for value in reached)
