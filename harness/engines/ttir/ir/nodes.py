"""The parsed form of a module."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kernelgauge.model.errors import Unsupported
from kernelgauge.model.findings import SourceLine


class ParseError(Unsupported):
    """The text is not IR in MLIR's generic form, as far as this parser knows it."""


@dataclass(frozen=True)
class Type:
    shape: tuple[int, ...]  # empty for a scalar
    element: str  # as MLIR spells it, such as "i32" or "bf16"; "ptr" for a pointer
    pointee: str = ""

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Bits:
    """A float that is written as its bit pattern, as infinities and NaNs are."""

    pattern: int


@dataclass(eq=False, repr=False, slots=True)
class Value:
    name: str
    type: Type
    op: Operation | None = None  # None for the argument of a block

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, repr=False, slots=True)
class Operation:
    name: str
    operands: list[Value]
    attributes: dict[str, Any]  # properties and discardable attributes alike
    successors: list[str]  # labels of blocks
    results: list[Value] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    source: SourceLine | None = None  # the innermost frame outside Triton's own library
    callers: tuple[SourceLine, ...] = ()  # the other frames: the calls that it was inlined through

    def __repr__(self) -> str:
        return f"<{self.name} at {self.source}>"

    def walk(self) -> Iterator[Operation]:
        """Every operation nested in this one, in the order of the text."""
        for region in self.regions:
            for block in region:
                for op in block.operations:
                    yield op
                    if op.regions:
                        yield from op.walk()

    def operand_groups(self) -> list[list[Value]]:
        """The operands, split as `operandSegmentSizes` says."""
        rest = iter(self.operands)
        return [[next(rest) for _ in range(n)] for n in self.attributes["operandSegmentSizes"]]


@dataclass(eq=False)
class Block:
    label: str
    arguments: list[Value]
    operations: list[Operation]


Region = list[Block]


@dataclass(frozen=True, eq=False)
class Module:
    functions: dict[str, Operation]  # each `tt.func` that has a body, by name

    @property
    def entry(self) -> Operation:
        """The kernel itself: the first public function."""
        for function in self.functions.values():
            if function.attributes.get("sym_visibility", "public") == "public":
                return function
        raise ParseError("the IR has no public function")

    def copy(self) -> Module:
        """A copy that may be rewritten. Copying is quicker than parsing the text again."""
        copies: dict[Value, Value] = {}

        def values(old: list[Value]) -> list[Value]:
            for value in old:
                if value not in copies:
                    copies[value] = Value(value.name, value.type)
            return [copies[value] for value in old]

        def block(old: Block) -> Block:
            return Block(old.label, values(old.arguments), list(map(operation, old.operations)))

        def operation(old: Operation) -> Operation:
            regions = [list(map(block, region)) for region in old.regions]
            op = Operation(
                old.name,
                values(old.operands),
                old.attributes.copy(),
                old.successors,
                values(old.results),
                regions,
                old.source,
                old.callers,
            )
            for result in op.results:
                result.op = op
            return op

        return Module({name: operation(function) for name, function in self.functions.items()})
