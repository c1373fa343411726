"""Say what values an input of a failing case holds, with numbers where they tell more."""

from typing import Final

import torch

from kernelgauge.generate.values import FAN_IN_SCALED
from kernelgauge.judge.numerics import as_numbers
from kernelgauge.trial.calls.lost_context import is_context_lost

# By the kind of value that the tensor was filled with. A kind that is not here is said by its name.
_WORDS: Final = {
    "tiny": "tiny values, from {low} to {high}",
    "large": "large values, from {low} to {high}",
    "far from zero": "about {median}",
    "very negative": "about {median}",
    "nearly constant": "all close to {median}",
    "constant": "all equal to {median}",
    "one dominant": "a few values far from the rest, from {low} to {high}",
    "zeros": "many zeros",
    "ties": "many equal values",
    "positive": "positive, from {low} to {high}",
    "mixed scales": "mixed magnitudes, from {low} to {high}",
    "rising": "rising along the last dimension",
    "midpoints": "halfway between the levels of a quantiser",
}


def _number(value: float) -> str:
    """With two significant digits."""
    short = float(f"{value:.2g}")
    return f"{short:,.0f}" if 100 <= abs(short) < 1e9 else f"{short:g}"


def values_in_words(kind: str, tensor: torch.Tensor) -> str:
    """`tensor` has elements, and was filled with that kind of value."""
    if kind == FAN_IN_SCALED:  # A workload has this kind, and is too large to copy.
        return "scaled by 1/sqrt(fan-in)"
    if kind not in _WORDS or tensor.is_meta or is_context_lost(tensor.device):
        return kind
    values = as_numbers(tensor.detach().cpu()).flatten()
    return _WORDS[kind].format(
        low=_number(float(values.min())),
        high=_number(float(values.max())),
        median=_number(float(values.median())),
    )
