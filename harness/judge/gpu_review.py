"""Review a failure on a GPU with the emulator's comparison of the same case.

A GPU has no exact run, so the noise allowance alone would call a right kernel wrong wherever it
rounds elsewhere than its reference. The emulator can tell what rounding to expect of it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Final

import torch

from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.numerics import distance, rms

_SAME_ORACLE: Final = 1e-6  # of its RMS; random numbers differ between devices
_DISAGREEMENT: Final = (
    "The emulator passes this case, so the GPU does something that it does not model."
)

EmulatedComparison = Callable[[int, str, float], Comparison | None]
"""Judges the emulator's output of that step and name, with that slack. None if it has none."""


def reviewed(comparison: Comparison, twin: Comparison | None) -> Comparison:
    """The GPU's failure with the emulator's diagnosis, or held to the emulator's allowance."""
    device = comparison.expected.device
    if twin is None or twin.expected.shape != comparison.expected.shape:
        return comparison
    apart = distance(twin.expected.to(device), comparison.expected)
    if rms(apart) > _SAME_ORACLE * rms(comparison.expected.double()):
        return comparison
    if twin.margin > 1:
        said = f"The emulator fails this case too. {twin.diagnosis}".strip()
        comparison = replace(comparison, cause=twin.cause, source=twin.source)
        return replace(comparison, diagnosis=said, emulator_agrees=True)
    allowed = torch.maximum(comparison.allowed, twin.allowed.to(device))
    ratio = (distance(comparison.actual, comparison.expected) / allowed).nan_to_num_(0, torch.inf)
    ratio = torch.where(
        comparison.ratio.isinf(), comparison.ratio, torch.minimum(ratio, comparison.ratio)
    )
    comparison = replace(comparison, allowed=allowed, ratio=ratio, diagnosis="")
    if comparison.margin <= 1:
        return comparison
    return replace(comparison, diagnosis=_DISAGREEMENT, emulator_agrees=False)
