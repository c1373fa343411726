"""What to look at. The command builds this before it imports anything slow."""

from dataclasses import dataclass
from pathlib import Path
from typing import Final

from kernelgauge.model.errors import UsageError
from kernelgauge.model.findings import SourceLine

TILES_MARK: Final = b"tiles saved by kernelgauge"  # the comment of their archive


@dataclass(frozen=True)
class Look:
    line: SourceLine | None = (
        None  # Its file may be any tail of the path. None: the finding's line.
    )
    program: tuple[int, ...] | None = None  # None: the one that fails
    visit: int | None = None  # which of the times that the line runs, from 1
    tiles: Path | None = None  # where to save the arrays


def parse_line(text: str, option: str) -> SourceLine | None:
    file, _, number = text.rpartition(":")
    if text and not (file and number.isdecimal()):
        raise UsageError(f"{option} must be FILE:LINE, such as kernel.py:24, not {text}")
    return SourceLine(file, int(number)) if text else None


def parse_program(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.strip("() ").rstrip(",").split(",")]
    if len(parts) > 3 or not all(part.isdecimal() for part in parts):
        raise UsageError(f"--program must be X, X,Y or X,Y,Z, such as 3,0, not {text}")
    return (*map(int, parts), 0, 0)[:3]
