"""Which accesses are ordered by acquire and release, when programs synchronise.

A program's execution is cut into epochs at each release, and each epoch has a number. Each program
keeps the set of epochs that happened before its current point, as the bits of an integer.
"""

from dataclasses import dataclass
from typing import Final

import numpy as np

# The sets' memory grows with the square of this: 256 MB if each epoch releases its own address.
MOST_EPOCHS: Final = 1 << 16


@dataclass(slots=True)
class VectorClock:
    """One program's place in the order."""

    place: int
    epoch: int = 0
    known: int = 0


class Ordering:
    def __init__(self) -> None:
        self.places = [0]  # the program of each epoch; they count from 1
        self.clock = VectorClock(0)  # of the program that is running
        self._published: dict[int, int] = {}  # by address

    @property
    def exhausted(self) -> bool:
        return len(self.places) > MOST_EPOCHS

    def start(self, place: int) -> VectorClock:
        self.clock = VectorClock(place)
        self._next_epoch()
        return self.clock

    def _next_epoch(self) -> None:
        if not self.exhausted:
            self.clock.epoch = len(self.places)
            self.clock.known |= 1 << self.clock.epoch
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
            self._next_epoch()

    def unordered(self, epochs: np.ndarray) -> np.ndarray:
        """Which of `epochs` may be concurrent with the running program. Epoch 0 means no access."""
        known = (self.clock.known | 1).to_bytes(len(self.places) // 8 + 1, "little")
        return np.frombuffer(known, np.uint8)[epochs >> 3] >> (epochs & 7) & 1 == 0
