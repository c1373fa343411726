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


def reviewed(seen: Comparison, twin: Comparison | None) -> Comparison:
    """The GPU's failure with the emulator's diagnosis, or held to the emulator's allowance."""
    device = seen.expected.device
    if twin is None or twin.expected.shape != seen.expected.shape:
        return seen
    apart = distance(twin.expected.to(device), seen.expected)
    if rms(apart) > _SAME_ORACLE * rms(seen.expected.double()):
        return seen
    if twin.margin > 1:
        said = f"The emulator fails this case too. {twin.diagnosis}".strip()
        seen = replace(seen, cause=twin.cause, source=twin.source)
        return replace(seen, diagnosis=said, emulator_agrees=True)
    allowed = torch.maximum(seen.allowed, twin.allowed.to(device))
    ratio = (distance(seen.actual, seen.expected) / allowed).nan_to_num_(0, torch.inf)
    ratio = torch.where(seen.ratio.isinf(), seen.ratio, torch.minimum(ratio, seen.ratio))
    seen = replace(seen, allowed=allowed, ratio=ratio, diagnosis="")
    if seen.margin <= 1:
        return seen
    return replace(seen, diagnosis=_DISAGREEMENT, emulator_agrees=False)
