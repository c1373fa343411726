"""Parse operands, and the values of initialisers."""

import re
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import Final

from kernelgauge.engines.ptx.syntax.nodes import (
    FloatLiteral,
    IntegerLiteral,
    MemoryOperand,
    OperandGroup,
    PtxOperand,
    PtxSyntaxError,
    Symbol,
)

NAME: Final = r"[A-Za-z_$%][A-Za-z0-9_$]*+"
_SYMBOL: Final = re.compile(rf"(!?)\s*({NAME}(?:\.\w+)?)\s*([-+].*)?", re.S)
_INTEGER: Final = re.compile(r"(0[xX][0-9a-fA-F]{1,32}|0[bB][01]{1,64}|[0-9]{1,39})[uU]?")
_HEXADECIMAL_FLOAT: Final = re.compile(r"(-?)0(?:[fF]([0-9a-fA-F]{8})|[dD]([0-9a-fA-F]{16}))")
_DECIMAL_FLOAT: Final = re.compile(
    r"[-+]?(?=.*[.eE])([0-9]++\.?[0-9]*+|\.[0-9]+)([eE][-+]?[0-9]+)?"
)
_TERM: Final = re.compile(r"([-+\s]*+)([^-+]++)")
_ITEM: Final = re.compile(r"((?:[^,{(\[]++|\{[^{}]*+\}|\([^()]*+\)|\[[^\[\]]*+\])*+)(,|\Z)")
_APPLIED: Final = re.compile(r"(generic|0[xX][0-9a-fA-F]{1,16})\s*\((.*)\)\s*([-+].*)?", re.S)
_CLOSING: Final = {"{": "}", "(": ")", "[": "]"}
_WARP_SIZE: Final = 32
_LONGEST_EXCERPT: Final = 60
_MOST_FACTORS: Final = 8

Renamer = Callable[[str], str]
"""Gives the unique name of what a name stands for in the current scope."""


def excerpt(text: str) -> str:
    """The start of `text`, quoted for a message."""
    return repr(" ".join(text[: 4 * _LONGEST_EXCERPT].split())[:_LONGEST_EXCERPT])


def parse_integer(text: str) -> int:
    """An integer, or a sum of products of integers, as inline assembly may have."""
    total, at = 0, 0
    while term := _TERM.match(text, at):
        factors = term[2].split("*")
        if len(factors) > _MOST_FACTORS:
            break
        product = -1 if term[1].count("-") % 2 else 1
        for factor in factors:
            product *= _parse_digits(factor.strip())
        total, at = total + product, term.end()
    if not at or at < len(text):
        raise PtxSyntaxError(f"expected an integer, and found {excerpt(text)}")
    return total


def _parse_digits(text: str) -> int:
    if text == "WARP_SZ":
        return _WARP_SIZE
    if match := _INTEGER.fullmatch(text):
        digits = match[1]
        if not digits.isdigit() or digits[0] != "0":
            return int(digits, 0)
        if not set(digits) & {"8", "9"}:
            return int(digits, 8)
    raise PtxSyntaxError(f"expected a number, and found {excerpt(text)}")


def _parse_number(text: str) -> IntegerLiteral | FloatLiteral:
    if match := _HEXADECIMAL_FLOAT.fullmatch(text):
        size = 4 if match[2] else 8
        sign = 1 << 8 * size - 1 if match[1] else 0
        return FloatLiteral(int(match[2] or match[3], 16) ^ sign, size)
    if _DECIMAL_FLOAT.fullmatch(text):
        return FloatLiteral(int.from_bytes(struct.pack(">d", float(text))), 8)
    return IntegerLiteral(parse_integer(text))


def _parse_scalar(text: str, rename: Renamer) -> Symbol | IntegerLiteral | FloatLiteral:
    match = _SYMBOL.fullmatch(text)
    if match is None or match[2] == "WARP_SZ":
        return _parse_number(text)
    offset = parse_integer(match[3]) if match[3] else 0
    return Symbol(rename(match[2]), bool(match[1]), offset)


def split_list(text: str) -> list[str]:
    """The items between those commas that are outside brackets."""
    if not text or text.isspace():
        return []
    items, at = [], 0
    while match := _ITEM.match(text, at):
        items.append(match[1].strip())
        if not match[2]:
            return items
        at = match.end()
    raise PtxSyntaxError(f"a bracket is not closed in {excerpt(text)}")


def parse_operand(text: str, rename: Renamer) -> PtxOperand:
    """Brackets of one kind do not nest, so this recurses only a few times."""
    if "|" in text:
        first, _, second = text.partition("|")
        items = parse_operand(first.strip(), rename), _parse_scalar(second.strip(), rename)
        return OperandGroup("|", items)
    bracket = text[:1]
    if bracket not in _CLOSING:
        return _parse_scalar(text, rename)
    if text[-1] != _CLOSING[bracket] or bracket in text[1:]:
        raise PtxSyntaxError(f"expected an operand, and found {excerpt(text)}")
    inner = tuple(parse_operand(item, rename) for item in split_list(text[1:-1]))
    if bracket != "[":
        return OperandGroup(bracket, inner)
    match inner:
        case (Symbol(name, False, offset), *rest):
            return MemoryOperand(name, offset, tuple(rest))
        case (IntegerLiteral(address),):
            return MemoryOperand(None, address)
    raise PtxSyntaxError(f"expected an address, and found {excerpt(text)}")


def parse_initial_value(text: str) -> Symbol | IntegerLiteral | FloatLiteral:
    """A number or an address, which may be written `generic(x)+4`, or `0xFF00(x)` for a byte."""
    if text.isascii() and text.isdigit():
        return IntegerLiteral(_parse_digits(text))
    applied = _APPLIED.fullmatch(text)
    if applied is None:
        return _parse_scalar(text, str)
    inner = parse_initial_value(applied[2].strip()) if text.count("(") <= 2 else None
    if not isinstance(inner, Symbol):
        raise PtxSyntaxError(f"expected the address of a variable, and found {excerpt(text)}")
    if applied[1] != "generic":
        return replace(inner, byte=max(int(applied[1], 16).bit_length() - 1, 0) // 8)
    offset = parse_integer(applied[3]) if applied[3] else 0
    return replace(inner, offset=inner.offset + offset, is_generic=True)
