"""Small elements that rounding has left with no sure digit, beside large ones that are fine.

Any result has a few elements that cancel by chance, so a rule for each element alone would fail
right kernels. A formula that cancels by its nature, such as a total less a prefix, loses far more
elements than chance does, and loses the same ones when its inputs are moved a little.
"""

from dataclasses import dataclass, replace
from typing import Final

import torch

from kernelgauge.judge.numerics import distance

_ROUNDINGS_LOST: Final = 5  # an element is lost if it is off by 2 to this power roundings
_LEAST_SHARE: Final = 2.0**-10  # and by this share of itself: half of float32's digits
NEGLIGIBLE: Final = 2.0**-14  # of a result's size; an exponential's tail has errors below it
_FEWEST: Final = 8  # lost elements with distinct values
_BEYOND_CHANCE: Final = 4.0
# If results cross zero with a flat density, relative errors have Cauchy's tail. The share of them
# above t is then this number times their lower quartile, over t.
_CAUCHY_TAIL: Final = 1.55
_PEERS: Final = 4.0  # elements count beside the lost ones if their error is within this factor


def lost_share(bits: int) -> float:
    """The relative error from which an element is lost, in a case of that many significant bits."""
    return max(2.0 ** (_ROUNDINGS_LOST - 1 - bits), _LEAST_SHARE)


@dataclass(frozen=True)
class Losses:
    exact: torch.Tensor
    errors: torch.Tensor  # finite
    allowed: torch.Tensor
    share: float

    @classmethod
    def of(cls, values: torch.Tensor, exact: torch.Tensor, share: float) -> "Losses":
        errors = distance(values, exact).nan_to_num_(0, 0)
        return cls(exact, errors, exact.abs().nan_to_num_(0).mul_(share), share)

    @property
    def lost(self) -> torch.Tensor:
        return self.errors > self.allowed

    def allowing(self, room: torch.Tensor | float) -> "Losses":
        return replace(self, allowed=self.allowed.clamp(min=room))

    def are_many(self, lost: torch.Tensor) -> bool:
        return int(lost.sum()) >= _FEWEST and len(self.exact[lost].unique()) >= _FEWEST

    def are_beyond_chance(self) -> bool:
        lost = self.lost
        if not self.are_many(lost):
            return False
        peers = self.errors >= self.errors[lost].median() / _PEERS
        relative = self.errors[peers] / self.exact[peers].abs()
        lower_quartile = float(relative.kthvalue(len(relative) // 4 + 1).values)
        by_chance = len(relative) * _CAUCHY_TAIL * lower_quartile / self.share
        return int(lost.sum()) > _BEYOND_CHANCE * by_chance
