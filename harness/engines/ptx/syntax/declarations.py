"""Parse the declarations of variables, parameters and registers."""

import math
import re
from typing import Final

from kernelgauge.engines.ptx.syntax.nodes import TYPE_SIZES, PtxSyntaxError, Variable
from kernelgauge.engines.ptx.syntax.operands import (
    NAME,
    excerpt,
    parse_initial_value,
    parse_integer,
    split_list,
)

SPACES: Final = frozenset({"global", "const", "shared", "local", "param", "reg", "tex"})
_VECTORS: Final = {"v2": 2, "v4": 4, "v8": 8}
_QUALIFIER: Final = re.compile(
    r"\s*+\.(\w++)(?:\s++([0-9]\w*+)|\s*+\([^()]*+(?:\([^()]*+\))?\s*\))?"
)
_DECLARATOR: Final = re.compile(rf"({NAME})((?:\s*+\[[^\[\]]*+\])*+)")
_REGISTERS: Final = re.compile(rf"({NAME})\s*+(?:<\s*+([0-9]{{1,9}})\s*+>)?")
_DIMENSION: Final = re.compile(r"\[([^\]]*)\]")
_MOST_DIMENSIONS: Final = 16


def _parse_qualifiers(text: str) -> tuple[Variable, str]:
    """What the words with dots say, as a variable with no name, and the text after them."""
    words: list[str] = []
    alignment, at = 0, 0
    while match := _QUALIFIER.match(text, at):
        # After `.ptr`, a space and an alignment are those of what the parameter points to.
        if "ptr" not in words:
            words.append(match[1])
            if match[1] == "align":
                alignment = parse_integer(match[2] or "")
        at = match.end()
    spaces = [word for word in words if word in SPACES]
    types = [word for word in words if word in TYPE_SIZES]
    if len(spaces) != 1 or len(types) != 1:
        raise PtxSyntaxError(f"expected a state space and a type in {excerpt(text)}")
    count = next((_VECTORS[word] for word in words if word in _VECTORS), 1)
    alignment = alignment or count * TYPE_SIZES[types[0]]
    if alignment & alignment - 1:
        raise PtxSyntaxError(f"the alignment is no power of two in {excerpt(text)}")
    return Variable("", spaces[0], types[0], count, alignment, "extern" in words), text[at:]


def parse_variables(text: str) -> list[Variable]:
    """The variables of one declaration, which is given without its semicolon."""
    head, _, values = text.partition("=")
    common, declarators = _parse_qualifiers(head)
    items = values.replace("{", " ").replace("}", " ").split(",") if values else []
    initial = tuple(parse_initial_value(item.strip()) for item in items)
    variables = []
    for declarator in split_list(declarators):
        match = _DECLARATOR.fullmatch(declarator)
        lengths = [length.strip() for length in _DIMENSION.findall(match[2])] if match else []
        if match is None or len(lengths) > _MOST_DIMENSIONS:
            raise PtxSyntaxError(
                f"expected the name of a variable, and found {excerpt(declarator)}"
            )
        count = common.count * math.prod(parse_integer(length) for length in lengths if length)
        if "" in lengths:
            count = len(initial)
        # A short row of a nested initialiser would have to be padded, which no compiler asks for.
        if count < len(initial) or (values.count("{") > 1 and count != len(initial)):
            raise PtxSyntaxError(f"the size of {match[1]} does not fit its initialiser")
        space, type_, alignment = common.space, common.type, common.alignment
        variables.append(
            Variable(match[1], space, type_, count, alignment, common.is_extern, initial)
        )
    if not variables or (initial and len(variables) > 1):
        raise PtxSyntaxError(f"expected one variable in {excerpt(text)}")
    return variables


def parse_registers(text: str) -> tuple[str, list[tuple[str, int | None]]]:
    """The type, and each name with its count: `%r<3>` declares `%r0`, `%r1` and `%r2`."""
    common, declarators = _parse_qualifiers(text)
    if common.count > 1:
        raise PtxSyntaxError(f"registers that are vectors are not supported: {excerpt(text)}")
    names = []
    for declarator in split_list(declarators):
        if (match := _REGISTERS.fullmatch(declarator)) is None:
            raise PtxSyntaxError(
                f"expected the name of a register, and found {excerpt(declarator)}"
            )
        names.append((match[1], int(match[2]) if match[2] else None))
    return common.type, names
