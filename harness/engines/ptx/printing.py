"""Formats what a kernel's printf was given."""

import re
import struct
from collections.abc import Callable
from typing import Final

_CONVERSION: Final = re.compile(r"%([-+ #0]*\d{0,3}(?:\.\d{0,3})?)(hh|h|ll|l|z|t|j)?([a-zA-Z%])")


def text_of(format_address: int, arguments: bytes, string_at: Callable[[int], str | None]) -> str:
    """Each argument is aligned to its own size, and a float has become a double."""
    offset = 0

    def take(code: str) -> int | float:
        nonlocal offset
        size = struct.calcsize(code)
        offset += -offset % size + size
        return struct.unpack(code, arguments[offset - size : offset].ljust(size, b"\0"))[0]

    def convert(found: re.Match[str]) -> str:
        flags, length, kind = found.groups("")
        is_long = length not in ("", "h", "hh")
        if kind in "di":
            return f"%{flags}d" % take("q" if is_long else "i")
        if kind in "uxXo":
            return f"%{flags}{kind}" % take("Q" if is_long else "I")
        if kind in "eEfFgG":
            return f"%{flags}{kind}" % take("d")
        if kind in "aA":
            return float(take("d")).hex()
        if kind == "c":
            return f"%{flags}c" % (int(take("I")) % 256)
        if kind == "p":
            return hex(int(take("Q")))
        if kind == "s":
            text = string_at(int(take("Q")))
            return f"%{flags}s" % ("(a string in the thread's memory)" if text is None else text)
        return "%" if kind == "%" else found[0]

    return _CONVERSION.sub(convert, string_at(format_address) or "")
