"""The kinds of value that a tensor is filled with. Each aims at a family of faults."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray

from kernelgauge.generate import float4
from kernelgauge.generate.float4 import FLOAT4
from kernelgauge.generate.midpoints import midpoints
from kernelgauge.model.errors import DeclarationError

Array = NDArray[np.float64]

LARGEST: Final = 1e4  # the magnitude that values reach where the builder sets no bound

E8M0: Final = torch.float8_e8m0fnu
# Where the builder sets no bound, a scale is a normal float16, and so is 448 times the scale.
_LEAST_SCALE, _LARGEST_SCALE = 2.0**-14, 2.0**7
# Float4 values are drawn three times as wide as others, or 4 and 6 would hardly ever occur.
FLOAT4_SPREAD: Final = 3.0


@dataclass(frozen=True)
class _Draw:
    rng: np.random.Generator
    shape: tuple[int, int]  # all leading dimensions as rows, and the last as columns
    low: float
    high: float
    tiny: tuple[float, float]  # the powers of ten between which "tiny" lies

    @property
    def centre(self) -> float:
        """The value in range that is nearest to zero."""
        return min(max(0.0, self.low), self.high)

    def noise(self) -> Array:
        """Standard normal, or narrower if the range is."""
        return self.rng.standard_normal(self.shape) * min(1.0, (self.high - self.low) / 4)

    def power(self, low: float, high: float) -> float:
        return float(10 ** self.rng.uniform(low, high))

    def toward(self, edge: float) -> float:
        """A random point between the centre and `edge`, and not close to the centre."""
        reach = abs(edge - self.centre)
        least = min(reach / 2, max(10.0, reach / 200))
        distance = least * (reach / least) ** self.rng.random() if reach else 0.0
        return self.centre + math.copysign(distance, edge - self.centre)

    def far(self) -> float:
        edges = [edge for edge in (self.high, self.high, self.low) if edge != self.centre]
        return self.toward(float(self.rng.choice(edges))) if edges else self.centre


def _normal(draw: _Draw) -> Array:
    return draw.centre + draw.noise()


def _tiny(draw: _Draw) -> Array:
    return draw.centre + draw.noise() * draw.power(*draw.tiny)


def _large(draw: _Draw) -> Array:
    return draw.centre + draw.rng.standard_normal(draw.shape) * draw.far() / 2


def _far_from_zero(draw: _Draw) -> Array:
    return draw.far() + draw.noise()


def _nearly_constant(draw: _Draw) -> Array:
    return draw.centre + draw.noise().flat[0] + draw.noise() * draw.power(-4, -1.5)


def _constant(draw: _Draw) -> Array:
    return np.full(draw.shape, draw.centre + draw.noise().flat[0])


def _one_dominant(draw: _Draw) -> Array:
    values = _normal(draw)
    rows, cols = draw.shape
    chosen = np.arange(rows) if draw.rng.random() < 0.5 else draw.rng.integers(rows, size=1)
    at = np.where(
        draw.rng.random(len(chosen)) < 0.3, cols - 1, draw.rng.integers(cols, size=len(chosen))
    )
    values[chosen, at] = draw.toward(draw.high) if draw.high > draw.centre else draw.far()
    return values


def _very_negative(draw: _Draw) -> Array:
    # Past -104 every float32 exponential is zero, which is what breaks a softmax.
    return min(draw.toward(draw.low), max(draw.low, -150.0)) + draw.noise()


def _zeros(draw: _Draw) -> Array:
    rows, _ = draw.shape
    scope = [draw.shape, (rows, 1), draw.shape, (rows, 1), (1, 1)][draw.rng.integers(5)]
    share = 1.0 if scope == (1, 1) else 0.5
    return np.where(draw.rng.random(scope) < share, draw.centre, _normal(draw))


def _ties(draw: _Draw) -> Array:
    if draw.high - draw.low < 4:
        return draw.rng.choice(
            np.linspace(draw.low, draw.high, 5), draw.shape
        )  # both bounds among them
    return draw.centre + draw.rng.integers(-4, 5, draw.shape) / 2


def _midpoints(draw: _Draw) -> Array:
    return midpoints(draw.rng, draw.shape, draw.low, draw.high)


def _positive(draw: _Draw) -> Array:
    return draw.centre + np.abs(draw.noise())


def _mixed_scales(draw: _Draw) -> Array:
    scope = (draw.shape[0], 1) if draw.shape[0] > 1 and draw.rng.random() < 0.7 else draw.shape
    return draw.centre + draw.noise() * 10 ** draw.rng.uniform(-4, 2.5, scope)


def _rising(draw: _Draw) -> Array:
    return np.sort(draw.centre + draw.noise() * draw.power(0.3, 1.5), axis=-1)


def _fan_in_scaled(draw: _Draw) -> Array:
    rows, cols = draw.shape
    return draw.centre + draw.noise() / math.sqrt(cols if rows > 1 else 1)


# This is how a network's weights are initialised. With unit normal ones a deep op is chaotic.
FAN_IN_SCALED: Final = "fan-in scaled"

VALUES: Final[dict[str, Callable[[_Draw], Array]]] = {
    "normal": _normal,
    "tiny": _tiny,  # a misplaced epsilon, underflow
    "large": _large,  # overflow of a narrow intermediate, an exponential with no shift
    "far from zero": _far_from_zero,  # one-pass variance, early rounding, padding lanes
    "nearly constant": _nearly_constant,  # a variance near epsilon
    "constant": _constant,
    "one dominant": _one_dominant,  # a running maximum that is not applied to what came before
    "very negative": _very_negative,  # zero, or a finite number, standing in for -inf
    "zeros": _zeros,  # division by zero, `>` for `>=`
    "ties": _ties,
    "positive": _positive,  # sums that grow, and so outrun a narrow accumulator
    "mixed scales": _mixed_scales,  # a statistic taken from the wrong row
    "rising": _rising,  # a maximum that changes in every block
    "midpoints": _midpoints,  # a quantiser that rounds ties the wrong way
}

# Only a guarantee asks for these kinds. Each puts stretches of its value among normal ones.
MINUS_INFINITY, INFINITY, NAN, ZERO_BLOCKS = "some -inf", "some inf", "some NaN", "blocks of zeros"
_SPECIAL: Final = {MINUS_INFINITY: -math.inf, INFINITY: math.inf, NAN: math.nan, ZERO_BLOCKS: 0.0}

ALL_VALUES: Final = VALUES | {FAN_IN_SCALED: _fan_in_scaled} | dict.fromkeys(_SPECIAL, _normal)

UPSTREAM_VALUES: Final = ("normal", "normal", "normal", "positive", "constant", "zeros")
"""Upstream gradients keep unit scale: a larger one overflows float16 in any implementation."""


def _is_inside(value: float, low: float | None, high: float | None) -> bool:
    return (low is None or low <= value) and (high is None or value <= high)


@lru_cache(1024)
def _inward(bound: float, dtype: torch.dtype, toward: float) -> float:
    """The value of `dtype` that is nearest to `bound` without lying beyond it."""
    rounded = float(torch.tensor(bound, dtype=torch.float64).to(dtype))
    step = max(abs(bound), torch.finfo(dtype).tiny) * torch.finfo(dtype).eps / 4
    probe = bound
    while (rounded - bound) * toward < 0:
        probe += toward * step
        step *= 1.25
        rounded = float(torch.tensor(probe, dtype=torch.float64).to(dtype))
    return rounded


def _float_bounds(dtype: torch.dtype, low: float | None, high: float | None) -> tuple[float, float]:
    largest = torch.finfo(dtype).max
    first = low if low is not None and low > -math.inf else min(-LARGEST, 2 * min(high or 0, 0))
    last = high if high is not None and high < math.inf else max(LARGEST, 2 * max(low or 0, 0))
    first, last = max(first, -largest), min(last, largest)
    if first <= last:
        first, last = _inward(first, dtype, 1), _inward(last, dtype, -1)
    return first, last


def _ends(numbers: Iterable[float], low: float | None, high: float | None) -> tuple[float, float]:
    """The least and the largest of `numbers` in [low, high]. If there is none, they are crossed."""
    inside = [number for number in numbers if _is_inside(number, low, high)]
    return min(inside, default=math.inf), max(inside, default=-math.inf)


def _scale_bounds(low: float | None, high: float | None) -> tuple[float, float]:
    """Every e8m0 value is positive, so a `low` of zero or less sets no bound."""
    first, last = _ends((2.0**exponent for exponent in range(-127, 128)), low, high)
    if first > last:
        return first, last
    if low is None or low <= 0:
        first = max(first, min(_LEAST_SCALE, last / 16))
    if high is None or high == math.inf:
        last = min(last, max(_LARGEST_SCALE, first * 16))
    return first, last


def bounds(dtype: torch.dtype, low: float | None, high: float | None) -> tuple[float, float]:
    """The inclusive range of a tensor, as values of its dtype."""
    if dtype == FLOAT4:
        first, last = _ends(float4.NUMBERS, low, high)
        hint = ": its magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6"
    elif dtype == E8M0:
        first, last = _scale_bounds(low, high)
        hint = ": its values are the powers of two from 2**-127 to 2**127"
    else:
        first, last = _float_bounds(dtype, low, high)
        hint = ""
    if not first <= last:
        raise DeclarationError(f"make.tensor: no {dtype} value lies in [{low}, {high}]{hint}")
    return first, last


def _stretches(rng: np.random.Generator, shape: tuple[int, int]) -> NDArray[np.bool_]:
    """A mask of where a special value goes.

    The rows take turns: a long start, the whole row, nothing, a long end, one element, or half.
    """
    rows, cols = shape
    column, cut = np.arange(cols), rng.integers(cols // 2, cols, (rows, 1))
    start = column < np.maximum(cut, 1)
    single = column == rng.integers(cols, size=(rows, 1))
    patterns: list[Any] = [start, True, False, start[:, ::-1], single, rng.random(shape) < 0.5]
    chosen = (np.arange(rows)[:, None] + rng.integers(2 if rows > 1 else 6)) % len(patterns)
    return np.choose(chosen, patterns).astype(bool)


def _may_hold(value: float, dtype: torch.dtype, low: float | None, high: float | None) -> bool:
    if dtype == E8M0:  # It has no zero and no infinity, and its NaN is no scale.
        return False
    if math.isnan(value):
        return low is None and high is None and dtype != FLOAT4
    return _is_inside(value, low, high) and (value == 0 or dtype.itemsize > 1)


def _drawn(kind: str, draw: _Draw) -> Array:
    values = ALL_VALUES[kind](draw)
    # Reflected first, so that a one-sided range does not pile half of the values on its bound.
    if not draw.low <= values.min() <= values.max() <= draw.high:
        values = np.where(values < draw.low, 2 * draw.low - values, values)
        values = np.where(values > draw.high, 2 * draw.high - values, values)
    return values.clip(draw.low, draw.high)


def fill(
    kind: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    rng: np.random.Generator,
    low: float | None = None,
    high: float | None = None,
) -> torch.Tensor:
    """A contiguous CPU tensor of values in [low, high]."""
    first, last = bounds(dtype, low, high)
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    rows, cols = math.prod(shape[:-1]), shape[-1] if shape else 1
    if dtype == FLOAT4:
        # Such weights have their scale in another tensor. Scaled here, they would all be zero.
        kind = "normal" if kind == FAN_IN_SCALED else kind
        narrowed = first / FLOAT4_SPREAD, last / FLOAT4_SPREAD
        values = FLOAT4_SPREAD * _drawn(kind, _Draw(rng, (rows, 2 * cols), *narrowed, (-1, -0.7)))
    else:
        smallest = max(-9.0, math.log10(torch.finfo(dtype).tiny) - 1.5)
        values = _drawn(kind, _Draw(rng, (rows, cols), first, last, (smallest, -2.5)))
    if kind in _SPECIAL and _may_hold(_SPECIAL[kind], dtype, low, high):
        values[_stretches(rng, values.shape)] = _SPECIAL[kind]
    if dtype == FLOAT4:
        return float4.packed(torch.from_numpy(values).reshape(*shape, 2))
    return torch.from_numpy(values).to(dtype, copy=True).reshape(shape)
