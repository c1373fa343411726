"""A card's measured ceilings, and what they say about a time."""

from collections.abc import Mapping
from dataclasses import dataclass

# A kernel that only reads can beat a copy by a tenth, and estimated FLOPs can be off as much.
_IMPOSSIBLE_BELOW = 0.75
# The measured rates are for 16-bit operands; tensor cores do 8-bit ones twice as fast.
_NARROW_SPEED_UP = 2


@dataclass(frozen=True)
class Work:
    """What a call must do, whichever subject does it."""

    least_bytes: int
    flops: int
    dot_flops: int


@dataclass(frozen=True)
class Roofline:
    bytes_per_s: float  # of a large copy, counting bytes read and written
    flops_per_s: Mapping[str, float]  # of a large matrix product, by dtype
    cache_bytes: int

    def share(self, work: Work, dtype: str, seconds: float) -> float:
        """The least time that the ceilings allow, over the time taken."""
        rate = self.flops_per_s.get(dtype, max(self.flops_per_s.values()))
        return max(work.least_bytes / self.bytes_per_s, work.dot_flops / rate) / seconds

    def is_impossible(self, work: Work, seconds: float) -> bool:
        # The last writes may still sit in the cache when the clock stops.
        moving = (work.least_bytes - self.cache_bytes) / self.bytes_per_s
        multiplying = work.dot_flops / (_NARROW_SPEED_UP * max(self.flops_per_s.values()))
        return seconds < _IMPOSSIBLE_BELOW * max(moving, multiplying)
