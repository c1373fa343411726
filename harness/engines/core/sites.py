"""The places where a kernel rounds, as its exact run shows them to the judge."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Final

from kernelgauge.model.findings import SourceLine

SIGNIFICANT_BITS: Final = {"float32": 24, "tf32": 11, "float16": 11, "bfloat16": 8}


class Rounded(Enum):
    """What it is that a site rounds."""

    RESULT = "the result of arithmetic"
    CAST = "a cast"
    OPERAND = "an operand of a matrix product, or of a sum of products"
    ACCUMULATOR = "a sum, or a value that is carried round a loop"
    CONSTANT = "a constant"  # already rounded, when the kernel was compiled
    KEPT = "a value whose rounding the exact run cannot take out, such as a cached table's"


@dataclass(frozen=True)
class RoundingSite:
    source: SourceLine | None
    format: str  # a key of SIGNIFICANT_BITS
    rounded: Rounded

    @property
    def bits(self) -> int:
        return SIGNIFICANT_BITS[self.format]


Rounder = Callable[[RoundingSite, Any], Any]
"""Takes the float64 NumPy array that passes a site, and returns the one to go on with."""
