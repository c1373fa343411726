"""What goes into an engine and what comes out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Final

import numpy as np

from kernelgauge.engines.core.observer import ProgramObserver
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind, SourceLine

UNWRITTEN: Final = 0x7FFA
"""The 16-bit word that fills memory nobody wrote.

Repeated, it is a NaN in float16, bfloat16, float32 and float64, with a payload that no arithmetic
produces, and a rare 32-bit or 64-bit integer. Narrower integers and fp8 have no value to spare.
"""


@dataclass(frozen=True, eq=False)
class Buffer:
    """One allocation. Arguments that view the same storage have the same address."""

    address: int
    nbytes: int
    data: np.ndarray | None  # writable uint8, over all of it; None in a dry run
    fresh: bool = True  # False if it cannot hold UNWRITTEN words, which saves looking for them
    # For an exact run: gives a float64 for each of its elements, when they are read as that dtype.
    shadow: Callable[[np.dtype], np.ndarray] | None = None
    shadowed_as: str = ""  # the dtype of the floats that it is already known to hold, in that run


@dataclass(frozen=True, eq=False)
class Pointer:
    """A tensor passed to a kernel. Only the elements of this view may be accessed."""

    name: str
    buffer: Buffer
    offset: int  # bytes from the start of the buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    itemsize: int
    dtype: str = ""  # torch's name for it, for code whose pointers have no types


Argument = Pointer | int | float | bool | bytes | None
Grid = tuple[int, int, int]
Resolver = Callable[[int], Buffer | Pointer | None]
"""Finds the allocation that holds an address which a kernel made from an integer."""


@dataclass(frozen=True, eq=False)
class Touched:
    """Runs of consecutive elements that one execution of a load, store or atomic touched."""

    source: SourceLine | None
    address: int  # of the buffer
    starts: np.ndarray  # in elements
    length: int
    programs: np.ndarray  # each run's place in the grid, with x running fastest
    itemsize: int
    is_atomic: bool


@dataclass(frozen=True)
class LaunchOptions:
    audits: bool = True  # look for races, false hints and reductions that depend on their order
    waived: frozenset[Kind] = frozenset()  # faults after which the launch goes on
    multiprocessors: int = 1
    exact_dot: bool = False  # every matrix product has the card's own bits
    ideal_dot: bool = False  # none has, not even those of fp8
    shuffle: int | None = None  # a seed for another order of programs and of their atomics
    writes: list[Touched] | None = None  # each is filled, if it is a list
    reads: list[Touched] | None = None
    observer: ProgramObserver | None = None  # for an engine that `offers_observer`


@dataclass(frozen=True)
class LaunchStats:
    """What an engine established in one launch. Each fact is false until the engine sets it."""

    lines_reached: frozenset[SourceLine]
    notes: tuple[str, ...] = ()  # checks that were off, as sentences
    waived: tuple[KernelFault, ...] = ()  # the first of each kind at each line
    bounds_checked: bool = False
    races_checked: bool = False  # to the launch's end
    gaps: tuple[str, ...] = ()  # what ran and could not be checked, as sentences
    race_gaps: tuple[str, ...] = ()  # likewise, and of no concern if races are waived
    call_lines: frozenset[SourceLine] = frozenset()  # of calls whose bodies are in `Code.lines`
    modelled_dots: frozenset[SourceLine] = frozenset()  # that ran with the card's own accumulation
    atomics: frozenset[SourceLine] = frozenset()  # that ran


@dataclass(frozen=True)
class Traffic:
    """Bytes moved through one pointer argument."""

    read: int  # as requested, summed over programs
    written: int
    distinct_read: int  # each byte once: what a perfect cache would leave
    distinct_written: int
    reread: int = 0  # the part of `read` that the same program had read before
    rewritten: int = 0


@dataclass(frozen=True)
class Survey:
    programs: int
    traffic: Mapping[str, Traffic]  # by argument name
    flops: int  # all floating-point work, a multiply-add counting as two
    dot_flops: int  # the part of it in matrix products
    exact: bool  # False if the figures were scaled up from a sample, or rest on a guess
    guessed: bool = False  # whether work that depends on data was guessed: they may be far off
    unchecked: tuple[str, ...] = ()  # why overflow could not be ruled out somewhere, as sentences
    error: float = 0.0  # how far the sample may have put the bytes and FLOPs off, as a share
    parallelism: float = 0.0  # all programs' bytes over those of the busiest one
    dot_bits: int | None = None  # the width of the narrowest operands of a matrix product
    # By source line, over all programs: how often it ran, and the bytes that it loaded.
    executions: Mapping[SourceLine, float] = field(default_factory=dict)
    loaded: Mapping[SourceLine, float] = field(default_factory=dict)
    instructions: float | None = None  # of all threads, if the code is close to machine code


@dataclass(frozen=True)
class Reach:
    """How near a launch comes to its limits. A share of 1 is at the limit."""

    int32_share: float = 0.0  # of the largest int32 behind an address, a mask or a branch
    grid_share: float = 0.0  # of the grid's fullest axis
    # The branches that all programs took alike, each with the way taken. Other arguments may lead
    # such a launch through other code.
    uniform_branches: frozenset[tuple[SourceLine | None, bool]] = frozenset()
    unchecked: tuple[str, ...] = ()  # as in `Survey`

    @property
    def share(self) -> float:
        return max(self.int32_share, self.grid_share)
