"""The records that PTX text is parsed into."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final

TYPE_SIZES: Final = {
    **{f"{kind}{8 * size}": size for kind in "bus" for size in (1, 2, 4, 8)},
    "f16": 2,
    "bf16": 2,
    "f16x2": 4,
    "bf16x2": 4,
    "tf32": 4,
    "f32": 4,
    "f64": 8,
    "e4m3x2": 2,
    "e5m2x2": 2,
    "b128": 16,
    "pred": 1,
    "texref": 8,
    "samplerref": 8,
    "surfref": 8,
}
"""The bytes of each type that a register or a variable may have."""


class PtxSyntaxError(ValueError):
    """The text is not PTX, or uses syntax that the parser does not know."""


@dataclass(frozen=True, slots=True)
class Symbol:
    """A register, a special register such as `%tid.x`, a variable, a label or a function.

    `_` discards a result. A name that is declared in an inner scope has `#N` appended.
    """

    name: str
    negated: bool = False  # as in `!%p1`
    offset: int = 0  # as in `table+8`
    is_generic: bool = False  # as in an initialiser's `generic(table)`
    byte: int | None = None  # an initialiser takes only this byte of the address, as `0xFF00(x)`


@dataclass(frozen=True, slots=True)
class IntegerLiteral:
    value: int  # may be negative


@dataclass(frozen=True, slots=True)
class FloatLiteral:
    bits: int
    size: int  # 4 for `0f...`, and 8 for `0d...` or a decimal number


@dataclass(frozen=True, slots=True)
class MemoryOperand:
    """`[base+offset]`."""

    base: str | None  # a register or a variable
    offset: int
    rest: tuple["PtxOperand", ...] = ()  # what follows a comma, as a texture's coordinates do


@dataclass(frozen=True, slots=True)
class OperandGroup:
    """A vector `{a, b}`, a call's list `(a, b)`, or two results `a|b`."""

    bracket: str  # "{", "(" or "|"
    items: tuple["PtxOperand", ...]


PtxOperand = Symbol | IntegerLiteral | FloatLiteral | MemoryOperand | OperandGroup


@dataclass(frozen=True, slots=True)
class DebugLocation:
    file: int  # a key of `ParsedModule.files`
    line: int  # 0 for code that belongs to no line
    column: int
    inlined_at: "DebugLocation | None" = None  # the call that this code was inlined at


@dataclass(frozen=True, slots=True)
class Statement:
    """One instruction, such as `@!%p1 ld.global.v2.f32 {%f1, %f2}, [%rd1+8];`."""

    opcode: str  # "ld"
    modifiers: tuple[str, ...]  # ("global", "v2", "f32")
    operands: tuple[PtxOperand, ...]
    guard: Symbol | None
    location: DebugLocation | None

    @property
    def mnemonic(self) -> str:
        return ".".join((self.opcode, *self.modifiers))


@dataclass(frozen=True, slots=True)
class Variable:
    """A parameter, or a variable in memory."""

    name: str
    space: str  # "global", "const", "shared", "local", "param", or "reg" for a .func's parameter
    type: str  # of an element: a key of TYPE_SIZES
    count: int  # of elements, over all dimensions. It is 0 for an extern array with no size.
    alignment: int
    is_extern: bool = False
    initial: tuple[Symbol | IntegerLiteral | FloatLiteral, ...] = ()  # the rest is zero

    @property
    def size(self) -> int:
        return self.count * TYPE_SIZES[self.type]


@dataclass(frozen=True)
class FunctionBody:
    statements: tuple[Statement, ...]
    labels: Mapping[str, int]  # the index of the next statement, which may be one past the last
    registers: Mapping[str, str]  # the type of each register that a statement names
    variables: Mapping[str, Variable]  # with the parameters of its calls
    branch_targets: Mapping[str, tuple[str, ...]]  # the labels in each table of a `brx.idx`


@dataclass(frozen=True, eq=False)
class PtxFunction:
    name: str
    is_kernel: bool
    parameters: tuple[Variable, ...]
    results: tuple[Variable, ...]
    directives: Mapping[str, tuple[int, ...]]  # such as {"maxntid": (256, 1, 1)}
    parse_body: Callable[[], FunctionBody] | None = field(repr=False)  # None if it is only declared

    @cached_property
    def body(self) -> FunctionBody | None:
        """Parsed on first use, so this may raise PtxSyntaxError."""
        return self.parse_body() if self.parse_body else None


@dataclass(frozen=True, eq=False)
class ParsedModule:
    version: str  # "9.0"
    target: str  # "sm_80"
    address_size: int
    files: Mapping[int, str]
    variables: Mapping[str, Variable]
    functions: Mapping[str, PtxFunction]
