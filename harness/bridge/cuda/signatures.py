"""The names of a kernel's parameters. PTX has none, so they are read from its source file."""

import functools
import re
from pathlib import Path
from typing import Final

from kernelgauge.engines.ptx import PtxKernel

_COMMENT: Final = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_BRACKETS: Final = re.compile(r"\([^()]*\)|<[^<>]*>|\[[^\[\]]*\]")
_LAST_NAME: Final = re.compile(r"[\s*&](\w+)\s*(?:=.*)?$", re.DOTALL)
_MOST_LINES: Final = 100  # of a signature


@functools.cache
def parameter_names(kernel: PtxKernel) -> list[str]:
    """They are numbered if the signature is not plain to read, as that of a macro is not."""
    count = len(kernel.parameter_sizes)
    names = _declared_names(kernel)
    if len(set(names)) == len(names) == count:
        return names
    return [f"parameter {at}" for at in range(1, count + 1)]


def _declared_names(kernel: PtxKernel) -> list[str]:
    if kernel.source is None:
        return []
    try:
        lines = Path(kernel.source.file).read_text(errors="replace").splitlines()
    except OSError:
        return []
    first = max(kernel.source.line - 1, 0)
    text = _COMMENT.sub(" ", "\n".join(lines[first : first + _MOST_LINES]))
    function = re.findall(r"\w+", _without_brackets(kernel.name))[-1:]
    opening = re.search(rf"\b{function[0]}\s*\(", text) if function else None
    if opening is None:
        return []
    parameters = _without_brackets(text[opening.end() :].partition("{")[0]).partition(")")[0]
    found = [_LAST_NAME.search(parameter) for parameter in parameters.split(",")]
    return [match[1] for match in found if match]


def _without_brackets(text: str) -> str:
    while (shorter := _BRACKETS.sub(" ", text)) != text:
        text = shorter
    return text
