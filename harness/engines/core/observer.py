"""Look inside a launch: the values that one program computes, in their order."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernelgauge.model.findings import SourceLine

Frames = tuple[SourceLine, ...]
"""A line and the calls that it was inlined through, innermost first."""


@dataclass(frozen=True, eq=False)
class Computed:
    """One result of one operation, a value that it stores, or a variable that a block is given."""

    frames: Frames
    operation: str  # such as "load" or "mulf"; empty for a parameter or a loop's variable
    values: np.ndarray  # for pointers, the offsets in elements from `pointer_into`
    name: str = ""  # the compiler's name for it, which begins with that of a variable
    pointer_into: str = ""  # the argument, if these are pointers
    undefined: np.ndarray | None = None  # the elements that nobody wrote, or that a mask left out
    used_at: frozenset[Frames] = frozenset()  # Empty frames mean that it leaves its block.
    stored_at: np.ndarray | None = None  # the addresses that a store wrote to


@dataclass(frozen=True)
class ProgramObserver:
    place: int  # the program's index in the grid, with x running fastest
    see: Callable[[Computed], None]
