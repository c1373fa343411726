"""What a front end tells the compiled costs about a kernel, for one card."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass

# Matrix instructions, fastest first, with the level that `compare` ranks them by.
MATRIX_INSTRUCTIONS = (
    ("tcgen05.mma", 2),
    ("wgmma.mma_async", 2),
    ("mma.sync", 1),
    ("v_mfma", 1),
)


@dataclass(frozen=True)
class Resources:
    registers: int  # a thread
    spills: int  # bytes a thread
    shared_memory: int  # bytes a block
    tensor_memory: int  # columns
    threads: int  # a block
    tensor_cores: int  # 0 for none, 1 for a warp's instructions, 2 for the asynchronous ones
    matrix_instruction: str
    load_bits: int  # the width that carries most of the bytes; 0 with no such access
    store_bits: int
    float64: int  # IR operations on doubles
    float64_line: str  # where the first of them is


@dataclass(frozen=True)
class Build:
    resources: Resources | None  # None if it was not compiled
    problem: str = ""  # why it cannot run on the target, as a clause; empty if it can
    remark: str = ""  # what the figures leave out, as a sentence


@dataclass(frozen=True)
class CodeProfile:
    threads: int  # of a program
    # Each of these lists holds pairs of a source line and a figure.
    outside_loops: list[tuple[int, float]]  # instructions
    inside_loops: list[tuple[int, float]]  # instructions in one trip
    pipelines: list[tuple[int, int]]  # the depth of each load in a loop
    looped_accesses: int  # This changes when a compiler unrolls a loop differently.
    unpipelined_by: str = "num_stages=1"  # what gives a loop a depth of 1


class TargetKernel(ABC):
    """A launch's kernel, bound for one card. It holds no tensor."""

    @property
    @abstractmethod
    def key(self) -> str:
        """This is equal for two launches that have the same build and the same profile."""

    @property
    def blocks_per_program(self) -> int:
        return 1

    @abstractmethod
    def build(self) -> Build:
        """Raises Unsupported if the compiler could not give an answer."""

    @abstractmethod
    def profile(self) -> CodeProfile:
        """Call this only if the build has no problem. It may raise Unsupported."""


def main_width(accesses: list[int]) -> int:
    """The widest width that, with those above it, carries more than half of the bits."""
    carried = 0
    for width, count in sorted(Counter(accesses).items(), reverse=True):
        carried += width * count
        if 2 * carried > sum(accesses):
            return width
    return 0
