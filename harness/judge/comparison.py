"""One output beside the oracle's, with the error that each element is allowed."""

from dataclasses import dataclass
from functools import cached_property

import torch

from kernelgauge.model.findings import Cause, SourceLine


@dataclass(frozen=True)
class Comparison:
    name: str
    dtype: torch.dtype
    actual: torch.Tensor  # `as_numbers`, like `expected`
    expected: torch.Tensor
    allowed: torch.Tensor
    ratio: torch.Tensor  # error / allowance; infinite for a NaN or an infinity out of place
    excused: int = 0  # elements that could not be judged, since rounding alone decides them
    cause: Cause | None = None  # of a failure
    # It takes an exact run to see this failure. For logic, `actual` is what that run gave.
    needs_exact_run: bool = False
    needs_judge: bool = False  # The elements fail together, by their bias, and none does alone.
    logic: "Comparison | None" = None  # of the exact run with the oracle, if that passed
    is_measured: bool = True  # False if only the part of the allowance that costs no run was used
    diagnosis: str = ""  # sentences on where the failure comes from
    source: SourceLine | None = None
    approximates: float = 0.0  # see `Finding`
    emulator_agrees: bool | None = None  # with a failure on a GPU; None if it could not run

    @cached_property
    def margin(self) -> float:
        """The largest error over its allowance. Above 1, the output is wrong."""
        return float(self.ratio.max()) if self.ratio.numel() else 0.0

    @property
    def wrong(self) -> torch.Tensor:
        return self.ratio > 1

    @property
    def sharpness(self) -> float:
        """The least relative error of the whole result that would fail."""
        shares = (self.allowed / self.expected.abs()).nan_to_num_(torch.inf, torch.inf)
        return float(shares.masked_fill_(~self.expected.isfinite(), torch.inf).min())

    def would_reject(self, values: torch.Tensor | int) -> bool:
        """Whether a kernel that gave `values` would fail on a finite element."""
        near = (self.expected - values).abs_() <= self.allowed
        return bool((~near & (self.expected.abs() + self.allowed < torch.inf)).any())
