"""A kernel while it is being decoded: its steps, its words and its arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from kernelgauge.engines.ptx.records import ARRAY_SHIFT
from kernelgauge.engines.ptx.syntax import Statement
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.findings import SourceLine

_MOST_ARRAYS: Final = (1 << 32 - ARRAY_SHIFT) - 2
MOST_ARRAY_BYTES: Final = 1 << ARRAY_SHIFT - 2  # more than any card has


class WordSlot(NamedTuple):
    """A register, by its first word. A predicate has 1 bit."""

    word: int
    bits: int

    @property
    def words(self) -> range:
        return range(self.word, self.word + (self.bits + 31) // 32)


ZERO: Final = WordSlot(0, 32)  # The next word is zero too.


@dataclass(slots=True, eq=False)
class JumpTarget:
    step: "DecodedStep | None" = None  # the one that follows it, once that is emitted


@dataclass(slots=True, eq=False)
class DecodedStep:
    handler: str
    results: list[WordSlot]
    sources: list[WordSlot]
    mode: int = 0
    immediate: int = 0
    flags: int = 0
    guard: int = 0
    index: int = 0
    statement: Statement | None = None
    source: SourceLine | None = None
    frames: Sequence[SourceLine] = ()  # its own line, and then those of the calls that lead to it
    target: JumpTarget | None = None
    refusal: str = ""  # why the engine cannot run it
    # The places among the sources of its global or generic addresses. An origin follows each.
    addresses: tuple[int, ...] = ()
    parameter: int | None = None  # the offset of the kernel's parameter that it gives


@dataclass(frozen=True)
class ArrayFacts:
    """An array of shared or local memory."""

    name: str  # as the compiler wrote it
    is_shared: bool
    size: int | None  # None for the dynamic shared memory


@dataclass(eq=False)
class KernelDraft:
    steps: list[DecodedStep] = field(default_factory=list)
    # These run once for each warp that is allocated, and give values that no block changes.
    prologue: list[DecodedStep] = field(default_factory=list)
    word_count: int = 2
    constants: list[tuple[int, int]] = field(default_factory=lambda: [(0, 0), (1, 0)])  # word, bits
    # For each float literal: its first row in `constants`, its bits, and its size in bytes.
    float_constants: list[tuple[int, int, int]] = field(default_factory=list)
    arrays: list[ArrayFacts] = field(default_factory=list)
    call_lines: set[SourceLine] = field(default_factory=set)
    _constant_words: dict[tuple[int, int, bool], int] = field(default_factory=dict)

    def new_slot(self, bits: int) -> WordSlot:
        slot = WordSlot(self.word_count, bits)
        self.word_count += (bits + 31) // 32
        return slot

    def constant(self, value: int, bits: int, *, is_float: bool = False) -> WordSlot:
        value %= 1 << max(bits, 32)
        key = (value, max(bits, 32), is_float)
        if key not in self._constant_words:
            slot = self.new_slot(bits)
            if is_float:
                self.float_constants.append((len(self.constants), value, bits // 8))
            for at, word in enumerate(slot.words):
                self.constants.append((word, value >> 32 * at & 0xFFFF_FFFF))
            self._constant_words[key] = slot.word
        return WordSlot(self._constant_words[key], bits)

    def new_array(self, array: ArrayFacts) -> int:
        """Its address in its own state space."""
        if len(self.arrays) == _MOST_ARRAYS or (array.size or 0) > MOST_ARRAY_BYTES:
            raise Unsupported("it has too much shared or local memory")
        self.arrays.append(array)
        return len(self.arrays) << ARRAY_SHIFT
