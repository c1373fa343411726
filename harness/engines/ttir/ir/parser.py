"""A parser for MLIR's generic form, which prints one operation or block label a line."""

import re
from functools import lru_cache
from typing import Any, Final

from kernelgauge.engines.ttir.ir import idioms, markers
from kernelgauge.engines.ttir.ir.nodes import (
    Block,
    Module,
    Operation,
    ParseError,
    Region,
    Type,
    Value,
)
from kernelgauge.engines.ttir.ir.syntax import (
    Locations,
    closing,
    parse_dictionary,
    parse_type,
    split_list,
)

_ALIAS_END: Final = re.compile(r"loc\d*\)")
_HEAD: Final = re.compile(r'(?:(%[^=]*) = )?"([\w.]+)"\(([^)]*)\)(?:\[([^\]]*)\])? *')
_VALUE: Final = re.compile(r"[^, ]+")
_LABEL: Final = re.compile(r"\^[\w.$-]+")
_ARGUMENT: Final = re.compile(r"(%[^:]+): (.*?)(?: loc\(.*)?")
_UNDEFINED: Final = Type((), "undefined")


def parse(text: str) -> Module:
    """Parse a module. Whatever precedes it, such as a diagnostic, is passed over."""
    lines = [line.strip() for line in text.split("\n")]
    start = next((at for at, line in enumerate(lines) if line.startswith('"builtin.module"')), None)
    if start is None:
        raise ParseError("the text holds no module in MLIR's generic form")
    parser = _Parser(lines, start)
    try:
        module = parser.operation()
    except (ValueError, IndexError) as error:
        line = lines[parser.at - 1][:200]
        raise ParseError(f"cannot read line {parser.at} of the IR ({error}): {line}") from None
    if parser.awaited:
        raise ParseError(f"the IR uses {next(iter(parser.awaited))} and never defines it")
    operations = list(module.walk())
    for op in operations:
        if markers.FOR_AMD in module.attributes:
            op.attributes[markers.FOR_AMD] = True
        else:
            idioms.rewrite(op)
    functions = (op for op in operations if op.name == "tt.func" and any(op.walk()))
    return Module({str(op.attributes.get("sym_name")): op for op in functions})


@lru_cache(maxsize=4096)
def _result_types(text: str) -> tuple[Type, ...]:
    if not text.startswith(": ("):
        raise ValueError("expected the operation's type")
    returned = text[closing(text, 2) :].removeprefix(" -> ")
    types = split_list(returned[1:-1]) if returned.startswith("(") else [returned]
    return tuple(map(parse_type, types))


@lru_cache(maxsize=4096)
def _properties(text: str) -> tuple[dict[str, Any], int]:
    """The properties that `text` starts with, and the index at which they end."""
    end = closing(text, 0)
    return parse_dictionary(text[1 : end - 1]), end


class _Parser:
    def __init__(self, lines: list[str], at: int) -> None:
        self.lines = lines
        self.at = at
        self.scope: dict[str, Value] = {}
        self.awaited: dict[str, Value] = {}  # used in a block that is printed before its definition
        aliases = (line.partition(" = ") for line in lines if line.startswith("#loc"))
        self.locations = Locations({name: location for name, _, location in aliases})

    def peek(self) -> str:
        while self.at < len(self.lines) and not self.lines[self.at]:
            self.at += 1
        if self.at == len(self.lines):
            raise ValueError("the text ends inside a region")
        return self.lines[self.at]

    def take(self) -> str:
        line = self.peek()
        self.at += 1
        return line

    def use(self, name: str) -> Value:
        return self.scope.get(name) or self.awaited.setdefault(name, Value(name, _UNDEFINED))

    def define(self, name: str, type_: Type, op: Operation | None) -> Value:
        value = self.awaited.pop(name, None) or Value(name, type_)
        value.type, value.op = type_, op
        self.scope[name] = value
        return value

    def operation(self) -> Operation:
        line = self.take()
        head = _HEAD.match(line)
        if head is None:
            raise ValueError("expected an operation")
        results, name, used, labels = head.groups("")
        operands = list(map(self.use, _VALUE.findall(used)))
        op = Operation(name, operands, {}, _LABEL.findall(labels) if labels else [], [], [])
        rest = line[head.end() :]
        if rest.startswith("<{"):
            before, _, location = rest.rpartition(" loc(#")  # all that differs in most lines
            attributes, end = _properties(before if _ALIAS_END.fullmatch(location) else rest)
            op.attributes.update(attributes)
            rest = rest[end:].lstrip()
        while rest in ("({", "}, {"):
            op.regions.append(self.region())
            rest = self.take().removeprefix("})").lstrip()
        if rest.startswith("{"):
            end = closing(rest, 0)
            op.attributes.update(parse_dictionary(rest[:end]))
            rest = rest[end:].lstrip()
        self.signature(op, results, rest)
        return op

    def signature(self, op: Operation, results: str, text: str) -> None:
        """Read `: (operand types) -> result types loc(...)` and define the results."""
        text, _, location = text.partition(" loc(")
        types = _result_types(text)
        names = []
        for group in _VALUE.findall(results):
            name, _, count = group.partition(":")
            if count and int(count) > len(types):
                raise ValueError("more results than types")
            names += [f"{name}#{at}" for at in range(int(count))] if count else [name]
        op.results = [
            self.define(name, type_, op) for name, type_ in zip(names, types, strict=True)
        ]
        if frames := self.locations.frames(location):
            op.source, op.callers = frames[0], frames[1:]

    def region(self) -> Region:
        outer, self.scope = self.scope, self.scope.copy()
        blocks: Region = []
        while not (line := self.peek()).startswith("}"):
            if line.startswith("^"):
                blocks.append(self.block_header())
                continue
            if not blocks:
                blocks.append(Block("^bb0", [], []))
            blocks[-1].operations.append(self.operation())
        self.scope = outer
        return blocks

    def block_header(self) -> Block:
        line = self.take()
        label = _LABEL.match(line)
        if label is None:
            raise ValueError("expected a block's label")
        arguments = []
        if line[label.end()] == "(":
            for item in split_list(line[label.end() + 1 : closing(line, label.end()) - 1]):
                argument = _ARGUMENT.fullmatch(item)
                if argument is None:
                    raise ValueError("expected a block's argument")
                arguments.append(self.define(argument[1], parse_type(argument[2]), None))
        return Block(label[0], arguments, [])
