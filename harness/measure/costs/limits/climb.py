"""Choose the values at which one size is tried, and say what its limit is.

Offsets grow with a size for as long as the same code runs, so a launch that holds vouches for the
smaller launches of its kernel. Where a wrapper or a kernel switches to other code, the last values
of the old code are looked at too, unless its offsets were far from any limit.
"""

import math
from functools import partial
from typing import Final

from kernelgauge.measure.costs.limits.ladder import Ladder
from kernelgauge.measure.costs.limits.rung import BareLaunch
from kernelgauge.model.gpus import GPUS
from kernelgauge.model.limits import LimitKind, SizeLimit

_LARGEST: Final = 1 << 40  # no size is grown further, though its tensors may still fit
_LONGEST_LEAP: Final = 64  # the largest factor of one step, so that a slow builder shows early
_WIDE_GAP: Final = 4  # a factor between two values, beyond which the middle is a geometric one
_MOST_WORK: Final = 150  # once a ladder has done this much work, no gap is narrowed further
_MANY_OPERATORS: Final = 1_000  # with more, the doublings within the headroom are left out
_MOST_OPERATORS: Final = 200_000  # the limit for one dry run within the headroom
_MOST_OPERATORS_BEYOND: Final = 10_000
_MOST_BUILDER_S: Final = 10.0
_NOTICEABLE_S: Final = 0.2
_GUESS_ERROR: Final = 1e-3  # as a share of a limit that was extrapolated from the offsets below it
_TOO_LONG: Final = "a larger dry run would take too long"


def _roundest(low: int, high: int) -> int:
    """The number above `low` and up to `high` with the most trailing zero bits."""
    bits = max((low ^ high).bit_length() - 1, 0)
    return high >> bits << bits


class Climb:
    def __init__(self, ladder: Ladder, top: int) -> None:
        """`top` is the largest value within the headroom."""
        self._ladder, self._top = ladder, top
        self._hints: list[int] | None = None
        self._gave_up_after: int | None = None  # no value above it is known to hold

    def run(self) -> SizeLimit:
        ladder = self._ladder
        low = ladder.start
        if not ladder.rung(low).launches and not ladder.rung(low).is_whole:
            return self._limit(None)
        values = self._within_headroom()
        for value in reversed(values):  # a larger launch that holds saves surveying smaller ones
            ladder.fault(value)
        if ladder.fault(low):
            return self._limit(low)
        high = values.pop(0) if values else self._leap(low)
        while high is not None:
            if (faulty := self._first_fault(low, high)) is not None:
                return self._limit(faulty)
            low, high = high, values.pop(0) if values else self._leap(high)
        return self._limit(None)

    def _within_headroom(self) -> list[int]:
        ladder, values = self._ladder, [self._ladder.start]
        is_cheap = ladder.rung(ladder.start).operators < _MANY_OPERATORS
        while values[-1] < self._top and ladder.rung(values[-1]).fits:
            low = values[-1]
            wish = min(low * (2 if is_cheap else _LONGEST_LEAP), self._top)
            value = ladder.allowed_near(wish, low, self._top + 1)
            if value is None or not self._can_afford(low, value, _MOST_OPERATORS):
                break
            values.append(value)
        return values[1:]

    def _can_afford(self, low: int, high: int, most_operators: int) -> bool:
        """Whether a dry run at `high` is cheap enough, if the host's work goes on growing."""
        rung, factor = self._ladder.rung(low), high / low
        base = self._ladder.rung(self._ladder.start)
        grows = low == self._ladder.start or rung.operators > 1.5 * base.operators
        is_slow = rung.builder_seconds > max(_NOTICEABLE_S, 2 * base.builder_seconds)
        if (is_slow and rung.builder_seconds * factor > _MOST_BUILDER_S) or (
            grows and rung.operators * factor > most_operators
        ):
            self._give_up_after(low)
            return False
        return True

    def _give_up_after(self, value: int) -> None:
        self._gave_up_after = min(value, self._gave_up_after or value)

    def _leap(self, low: int) -> int | None:
        """The next value beyond the headroom: if possible, one that just overfills the card."""
        ladder = self._ladder
        rung, base = ladder.rung(low), ladder.rung(ladder.start)
        if not (rung.fits and ladder.holds(low)) or low >= _LARGEST or self._gave_up_after:
            return None
        factor = float(_LONGEST_LEAP)
        if low == ladder.start:  # Nothing shows yet whether the host's work grows with this size.
            factor = min(factor, max(_MOST_OPERATORS_BEYOND / 2 / max(rung.operators, 1), 2))
        if rung.peak_bytes > base.peak_bytes:
            room = GPUS[ladder.plan.gpu].memory - rung.peak_bytes
            slope = (rung.peak_bytes - base.peak_bytes) / (low - ladder.start)
            factor = min(factor, 1.05 + room / slope / low)
        wish = _roundest(math.ceil(low * factor) - 1, math.ceil(low * factor * 1.2))
        high = ladder.allowed_near(wish, low, 2 * wish + ladder.step)
        if high is None or not self._can_afford(low, high, _MOST_OPERATORS_BEYOND):
            return None
        return high

    def _first_fault(self, low: int, high: int) -> int | None:
        """The least faulty value above `low` and up to `high`, while the tensors fit."""
        ladder = self._ladder
        is_faulty = ladder.fault(high) is not None
        if not ladder.rung(low).fits or (not is_faulty and self._is_vouched_for(low, high)):
            return None
        middle = self._between(low, high, is_faulty)
        if middle is not None and ladder.work > _MOST_WORK:
            middle = None
            if not (is_faulty and ladder.rung(high).fits):
                self._give_up_after(low)
        if middle is None:
            return high if is_faulty else None
        return self._first_fault(low, middle) or self._first_fault(middle, high)

    def _is_vouched_for(self, low: int, high: int) -> bool:
        """Whether the values between two that have no fault can be taken to have none."""
        ladder = self._ladder
        if ladder.rung(high).refusal and ladder.rung(low).is_whole and high > _WIDE_GAP * low:
            return False  # The limit is to say roughly where the refusals begin.
        for launch in ladder.rung(low).launches:
            if not self._goes_on(launch, high) and self._share(launch) * (high / low) ** 2 > 1:
                return False
        return True

    def _goes_on(self, launch: BareLaunch, high: int) -> bool:
        """Whether a launch at `high` runs the same code on sizes that are no smaller."""
        ladder = self._ladder
        for other in ladder.rung(high).launches:
            if other.covers(launch) and ladder.is_covered(other):
                return True
            if other.covers(launch) or other.kernel.outline == launch.kernel.outline:
                ours, theirs = ladder.reach(launch), ladder.reach(other)
                is_larger = other.covers(launch) or theirs.share >= ours.share
                if is_larger and theirs.uniform_branches >= ours.uniform_branches:
                    return True
        return False

    def _share(self, launch: BareLaunch) -> float:
        return self._ladder.reach(launch).share

    def _between(self, low: int, high: int, is_faulty: bool) -> int | None:
        """The next value to try. Round ones come first, since most limits lie at one."""
        ladder = self._ladder
        if high > _WIDE_GAP * low:
            wish = low << (high // low).bit_length() // 2
        else:
            quarter = (high - low) // 4
            wish = _roundest(low + quarter, high - max(quarter, 1))
            if is_faulty:
                wish = next((hint for hint in self._hinted(low) if low < hint < high), wish)
        return ladder.allowed_near(wish, low, high)

    def _hinted(self, low: int) -> list[int]:
        """Values around the limit, if the offsets at `low` grow in proportion to the size."""
        if self._hints is None:
            share = max(map(self._share, self._ladder.rung(low).launches), default=0)
            guess, step = low / share if share else 0, self._ladder.step
            least, most = int(guess * (1 - _GUESS_ERROR)), math.ceil(guess * (1 + _GUESS_ERROR))
            likeliest = _roundest(least, most)
            self._hints = [likeliest, likeliest + step, likeliest - step, least, most]
        return self._hints

    def _limit(self, faulty: int | None) -> SizeLimit:
        ladder = self._ladder
        held, doubt = None, ""
        for value in sorted(ladder.rungs):
            if value == faulty or ladder.fault(value) or (doubt := ladder.doubt(value)):
                break
            if ladder.holds(value):
                held = value
            if value == self._gave_up_after:
                doubt = _TOO_LONG
                break
        limit = partial(ladder.plan.limit, ladder.size)
        if faulty is not None and ladder.rung(faulty).fits and (fault := ladder.fault(faulty)):
            is_exact = held is not None and ladder.allowed_near(held, held, faulty) is None
            kind = LimitKind(fault.kind)
            return limit(kind, held, stops_at=faulty, is_exact=is_exact, source=fault.source)
        if held is not None and not ladder.rung(held).fits:
            return limit(LimitKind.MEMORY, held)
        if doubt:
            return limit(LimitKind.UNKNOWN, held, reason=doubt)
        above = min((value for value in ladder.rungs if value > (held or 0)), default=None)
        if above is None:
            if held is not None and held >= _LARGEST:
                return limit(LimitKind.MEMORY, held)
            return limit(LimitKind.REFUSED, held, reason="`where` or `rejects` rules it out")
        if ladder.rung(above).refusal:
            return limit(LimitKind.REFUSED, held, stops_at=above, reason=ladder.rung(above).refusal)
        return limit(LimitKind.MEMORY, held)
