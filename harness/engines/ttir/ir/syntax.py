"""The pieces of a line: strings, brackets, types, attributes and locations."""

import re
from functools import lru_cache
from typing import Any, Final

from kernelgauge.engines.ttir.ir.nodes import Bits, Type
from kernelgauge.model.findings import SourceLine

STRING: Final = r'"(?:[^"\\]|\\.)*"'
_PUNCTUATION: Final = re.compile(rf"{STRING}|->|[(\[{{<>}}\]),]")
_NESTING: Final = re.compile(r'["(\[{<]')
_ESCAPE: Final = re.compile(rb"\\([0-9A-Fa-f]{2}|.)", re.DOTALL)
_NAMED_ESCAPES: Final = {b"n": b"\n", b"t": b"\t"}
_TENSOR: Final = re.compile(r"tensor<((?:\d+x)*)(.*)>")
_POINTER: Final = re.compile(r"!tt\.ptr<(.*?)(?:, *(?:\d+|\"\w+\"))?>")
_NUMBER: Final = re.compile(r"(-?(?:0x[0-9A-Fa-f]+|\d+(?:\.\d*)?(?:[eE][-+]?\d+)?))(?: : (\w+))?")
_ENTRY: Final = re.compile(rf"({STRING}|[\w.$-]+)(?: = (.*))?")
_FRAME: Final = re.compile(rf"(#loc\d*)|({STRING})(?::(\d+))?")
_LIBRARY: Final = re.compile(r"[/\\]triton[/\\]language[/\\]")


@lru_cache(maxsize=1024)
def unquote(literal: str) -> str:
    def unescape(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes([int(code, 16)]) if len(code) == 2 else _NAMED_ESCAPES.get(code, code)

    return _ESCAPE.sub(unescape, literal[1:-1].encode()).decode(errors="replace")


def is_tritons(file: str) -> bool:
    return bool(_LIBRARY.search(file))


def closing(text: str, start: int) -> int:
    """The index just past the bracket that closes the one at `start`."""
    depth = 0
    for match in _PUNCTUATION.finditer(text, start):
        if match[0] in "([{<":
            depth += 1
        elif match[0] in ")]}>":
            depth -= 1
            if depth == 0:
                return match.end()
    raise ValueError("a bracket is never closed")


def split_list(text: str) -> list[str]:
    """Split at the commas that lie outside all brackets and strings."""
    if not _NESTING.search(text):
        return [item.strip() for item in text.split(",") if item.strip()]
    items, depth, start = [], 0, 0
    for match in _PUNCTUATION.finditer(text):
        if match[0] in "([{<":
            depth += 1
        elif match[0] in ")]}>":
            depth -= 1
        elif match[0] == "," and depth == 0:
            items.append(text[start : match.start()].strip())
            start = match.end()
    last = text[start:].strip()
    return [*items, last] if last else items


@lru_cache(maxsize=4096)
def parse_type(text: str) -> Type:
    shape: tuple[int, ...] = ()
    if tensor := _TENSOR.fullmatch(text):
        shape = tuple(int(extent) for extent in tensor[1].split("x")[:-1])
        text = split_list(tensor[2])[0]
    if pointer := _POINTER.fullmatch(text):
        return Type(shape, "ptr", pointer[1])
    return Type(shape, text)


def parse_dictionary(text: str) -> dict[str, Any]:
    """The entries of `{name = value, flag}`."""
    entries = {}
    for item in split_list(text[1:-1]):
        match = _ENTRY.fullmatch(item)
        if match is None:
            raise ValueError(f"{item!r} is not an attribute")
        name = unquote(match[1]) if match[1].startswith('"') else match[1]
        entries[name] = True if match[2] is None else parse_attribute(match[2])
    return entries


def parse_attribute(text: str, element: str = "") -> Any:
    """A Python value for the attribute, or its text if it is of a kind that has none."""
    if number := _NUMBER.fullmatch(text):
        return _parse_number(number[1], number[2] or element)
    if text in ("true", "false"):
        return text == "true"
    if re.fullmatch(STRING, text):
        return unquote(text)
    if text.startswith("@"):
        return unquote(text[1:]) if text.startswith('@"') else text[1:]
    if text.startswith("["):
        return [parse_attribute(item, element) for item in split_list(text[1:-1])]
    if text.startswith("{"):
        return parse_dictionary(text)
    if text.startswith("array<"):
        element, _, items = text[len("array<") : -1].partition(":")
        return [parse_attribute(item, element) for item in split_list(items)]
    if text.startswith("dense<"):
        end = closing(text, len("dense"))
        body = text[len("dense<") : end - 1]
        if body.startswith('"0x'):
            return bytes.fromhex(body[3:-1])
        return parse_attribute(body, parse_type(text[end:].removeprefix(" : ")).element)
    return text


def _parse_number(literal: str, element: str) -> int | float | Bits:
    is_float = element.startswith(("f", "bf"))
    if "0x" in literal:
        return Bits(int(literal, 16)) if is_float else int(literal, 16)
    return float(literal) if is_float or not literal.lstrip("-").isdigit() else int(literal)


class Locations:
    """Resolves locations through their aliases, to the line that a user would look at."""

    def __init__(self, aliases: dict[str, str]) -> None:
        self._aliases = aliases
        self._resolved: dict[str, tuple[SourceLine, ...]] = {}

    def source(self, location: str) -> SourceLine | None:
        return next(iter(self.frames(location)), None)

    def frames(self, location: str) -> tuple[SourceLine, ...]:
        """The source lines of a location, with the innermost frame first."""
        if location not in self._resolved:
            self._resolved[location] = ()  # ends a cycle of aliases
            found: list[SourceLine] = []
            for frame in _frames(location):
                if isinstance(frame, SourceLine):
                    found.append(frame)
                else:
                    found += self.frames(self._aliases.get(frame, ""))
            self._resolved[location] = tuple(dict.fromkeys(found))
        return self._resolved[location]


@lru_cache(maxsize=16384)
def _frames(location: str) -> tuple[str | SourceLine, ...]:
    """The aliases that a location refers to, and its lines outside Triton's own library."""
    return tuple(
        alias or SourceLine(unquote(literal), int(line))
        for alias, literal, line in _FRAME.findall(location)
        if alias or (line and not is_tritons(unquote(literal)))
    )
