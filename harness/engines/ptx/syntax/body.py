"""Parse the body of one function."""

import re
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Final

from kernelgauge.engines.ptx.syntax.declarations import parse_registers, parse_variables
from kernelgauge.engines.ptx.syntax.nodes import (
    DebugLocation,
    FunctionBody,
    PtxOperand,
    PtxSyntaxError,
    Statement,
    Symbol,
    Variable,
)
from kernelgauge.engines.ptx.syntax.operands import NAME, excerpt, parse_operand, split_list

_POSITION: Final = r"\s++([0-9]{1,9})\s++([0-9]{1,9})\s++([0-9]{1,9})"
_PART: Final = re.compile(
    rf"""\s*+(?:
        (?P<location>\.loc{_POSITION}
            (?:\s*+,\s*+function_name\s[^,]*+,\s*+inlined_at{_POSITION})?)
      | (?P<label>{NAME})\s*+:(?!:)
      | (?P<instruction>(?:@\s*+(?P<guard>!?\s*+{NAME})\s*+)?
            (?P<mnemonic>[a-z][\w.:]*+)(?P<operands>[^;]*+);)
      | (?P<directive>\.(?P<word>\w++)[^;]*+);
      | (?P<mark>[{{}};]|\Z)
    )""",
    re.X | re.A,
)
_IGNORED: Final = frozenset({"pragma", "callprototype", "calltargets"})
_MOST_SCOPES: Final = 64  # inside each other
_MOST_FRAMES: Final = (
    200  # of inlined calls, which keeps a location within Python's recursion limit
)


@dataclass(eq=False)
class _Scope:
    """The names that one pair of braces declares."""

    outer: "_Scope | None"
    suffix: str  # makes its names unique in the function
    names: dict[str, str | None] = field(default_factory=dict)  # a register's with its type
    ranges: dict[str, tuple[int, str]] = field(default_factory=dict)  # the count and the type
    operands: dict[str, PtxOperand] = field(default_factory=dict)  # those parsed so far, by text

    def register_type(self, name: str) -> str | None:
        prefix = name.rstrip("0123456789")
        count, type_ = self.ranges.get(prefix, (0, None))
        digits = name[len(prefix) :]
        return type_ if 0 < len(digits) < 10 and int(digits) < count else self.names.get(name)


class _BodyParser:
    def __init__(self, text: str, first_line: int, parameters: tuple[Variable, ...]) -> None:
        self._text, self._first_line = text, first_line
        self._scopes = [_Scope(None, "")]
        for parameter in parameters:
            if parameter.space == "reg":
                self._scopes[0].names[parameter.name] = parameter.type
        self._scope_count = 0
        self._location: DebugLocation | None = None
        self._frames: dict[tuple[str, ...], tuple[DebugLocation, int]] = {}
        self._last_label = ""
        # A label may be used before it is declared, so operands wait until all names are known.
        self._instructions: list[tuple[re.Match[str], _Scope, DebugLocation | None]] = []
        self._tables: dict[str, tuple[list[str], _Scope]] = {}
        self._labels: dict[str, int] = {}
        self._registers: dict[str, str] = {}
        self._variables: dict[str, Variable] = {}
        self._at = 0  # where the part that is being read starts

    def parse(self) -> FunctionBody:
        try:
            while self._at < len(self._text):
                self._read_part()
            if len(self._scopes) > 1:
                raise PtxSyntaxError("a brace is not closed")
            statements = tuple(self._statement(*parts) for parts in self._instructions)
        except PtxSyntaxError as error:
            start = len(self._text) - len(self._text[self._at :].lstrip())
            line = self._first_line + self._text.count("\n", 0, start)
            raise PtxSyntaxError(f"line {line} of the PTX: {error}") from None
        targets = {
            name: tuple(self._unique_name(scope, label) for label in labels)
            for name, (labels, scope) in self._tables.items()
        }
        return FunctionBody(statements, self._labels, self._registers, self._variables, targets)

    def _read_part(self) -> None:
        match = _PART.match(self._text, self._at)
        if match is None:
            raise PtxSyntaxError(
                f"expected a statement, and found {excerpt(self._text[self._at :])}"
            )
        if match["instruction"]:
            self._instructions.append((match, self._scopes[-1], self._location))
        elif match["location"]:
            self._locate(match.group(2, 3, 4), match.group(5, 6, 7))
        elif match["label"]:
            self._last_label = self._declare(match["label"], None)
            self._labels[self._last_label] = len(self._instructions)
        elif match["directive"]:
            self._read_directive(match["word"], match["directive"])
        elif match["mark"] == "{":
            if len(self._scopes) > _MOST_SCOPES:
                raise PtxSyntaxError("its braces are nested too deeply")
            self._scope_count += 1
            self._scopes.append(_Scope(self._scopes[-1], f"#{self._scope_count}"))
        elif match["mark"] == "}":
            if len(self._scopes) == 1:
                raise PtxSyntaxError("a brace is closed that was not opened")
            self._scopes.pop()
        self._at = match.end()

    def _locate(self, position: tuple[str, ...], call: tuple[str, ...]) -> None:
        """`inlined_at` names only a position. The last `.loc` there says where that was inlined."""
        caller, depth = None, 0
        if call[0] is not None:
            file, line, column = map(int, call)
            caller, depth = self._frames.get(call, (DebugLocation(file, line, column), 1))
            if depth >= _MOST_FRAMES:
                caller, depth = caller.inlined_at, depth - 1
        file, line, column = map(int, position)
        self._location = DebugLocation(file, line, column, caller)
        self._frames[position] = self._location, depth + 1

    def _declare(self, name: str, register_type: str | None) -> str:
        scope = self._scopes[-1]
        if name in scope.names:
            raise PtxSyntaxError(f"{name} is declared twice")
        scope.names[name] = register_type
        return name + scope.suffix

    def _read_directive(self, word: str, text: str) -> None:
        scope = self._scopes[-1]
        if word == "reg":
            type_, names = parse_registers(text)
            for name, count in names:
                if count is None:
                    self._declare(name, type_)
                else:
                    scope.ranges[name] = count, type_
        elif word == "branchtargets":
            self._tables[self._last_label] = split_list(text[len(word) + 1 :]), scope
        elif word not in _IGNORED:
            for variable in parse_variables(text):
                name = self._declare(variable.name, None)
                self._variables[name] = replace(variable, name=name)

    def _unique_name(self, scope: _Scope | None, name: str) -> str:
        while scope is not None:
            if type_ := scope.register_type(name):
                self._registers[name + scope.suffix] = type_
            if type_ or name in scope.names:
                return name + scope.suffix
            scope = scope.outer
        return name

    def _operand(self, text: str, scope: _Scope) -> PtxOperand:
        operand = scope.operands.get(text)
        if operand is None:
            operand = scope.operands[text] = parse_operand(text, partial(self._unique_name, scope))
        return operand

    def _statement(
        self, match: re.Match[str], scope: _Scope, location: DebugLocation | None
    ) -> Statement:
        self._at = match.start()
        opcode, *modifiers = match["mnemonic"].split(".")
        operands = [self._operand(text, scope) for text in split_list(match["operands"])]
        guard = self._operand(match["guard"], scope) if match["guard"] else None
        if not isinstance(guard, Symbol | None):
            raise PtxSyntaxError(f"expected a predicate, and found {excerpt(match['guard'])}")
        return Statement(opcode, tuple(modifiers), tuple(operands), guard, location)


def parse_body(text: str, first_line: int, parameters: tuple[Variable, ...]) -> FunctionBody:
    """`text` is what lies between the function's braces, with no comments."""
    return _BodyParser(text, first_line, parameters).parse()
