"""Which accesses are ordered by acquire and release, when programs synchronise.

A program's life is cut into stretches at each release, and each stretch has a number. What a
program knows is the set of stretches that happened before now, kept as the bits of an integer.
"""

from dataclasses import dataclass
from typing import Final

import numpy as np

# The sets grow with the square of this: 256 MB if every stretch ends at an address of its own.
MOST_STRETCHES: Final = 1 << 16


@dataclass(slots=True)
class VectorClock:
    """One program's place in the order."""

    place: int
    stretch: int = 0
    known: int = 0


class Ordering:
    def __init__(self) -> None:
        self.places = [0]  # the program of each stretch; they count from 1
        self.clock = VectorClock(0)  # of the program that is running
        self._published: dict[int, int] = {}  # by address

    @property
    def exhausted(self) -> bool:
        return len(self.places) > MOST_STRETCHES

    def start(self, place: int) -> VectorClock:
        self.clock = VectorClock(place)
        self._next_stretch()
        return self.clock

    def _next_stretch(self) -> None:
        if not self.exhausted:
            self.clock.stretch = len(self.places)
            self.clock.known |= 1 << self.clock.stretch
            self.places.append(self.clock.place)

    def acquire(self, addresses: list[int]) -> None:
        for address in addresses:
            self.clock.known |= self._published.get(address, 0)

    def release(self, addresses: list[int]) -> None:
        if not self.exhausted:
            for address in addresses:
                earlier = self._published.get(address)
                self._published[address] = (
                    earlier | self.clock.known if earlier else self.clock.known
                )
            self._next_stretch()

    def unordered(self, stretches: np.ndarray) -> np.ndarray:
        """Which of `stretches` may run at the same time as the running program. 0 is none."""
        known = (self.clock.known | 1).to_bytes(len(self.places) // 8 + 1, "little")
        return np.frombuffer(known, np.uint8)[stretches >> 3] >> (stretches & 7) & 1 == 0
