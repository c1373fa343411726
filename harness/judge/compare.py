"""Judge one result against the oracle."""

from dataclasses import dataclass
from functools import cached_property

import torch

from kernelgauge.judge.allowance import Allowance, all_finite, distance
from kernelgauge.judge.shadows import WIDER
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
    needs_judge: bool = False  # it is a failure of all elements together, and of none alone
    logic: "Comparison | None" = None  # of the exact run with the oracle, if that passed
    is_measured: bool = True  # False if only the part of the allowance that costs no run was used
    diagnosis: str = ""  # sentences on where the failure comes from
    source: SourceLine | None = None
    approximates: float = 0.0  # see `Finding`
    emulator_agrees: bool | None = None  # with a failure on a GPU; None if it could not run

    @cached_property
    def margin(self) -> float:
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


def compare(
    name: str,
    dtype: torch.dtype,
    actual: torch.Tensor,
    expected: torch.Tensor,
    allowance: Allowance,
    *,
    overflows: bool = False,
    logic_has_passed: bool = False,
) -> Comparison:
    """With `overflows`, the reference's own arithmetic leaves the dtype's range on this input."""
    error = distance(actual, expected)
    ratio = (error / allowance.width).nan_to_num_(0, torch.inf)  # 0 / 0: exact, as required
    if dtype not in WIDER:
        ratio.masked_fill_(ratio <= 1, 0)  # a flipped near tie is no step toward failing
    undecided = allowance.chaotic
    if dtype.is_floating_point and not all_finite(error):
        unlike = error.isinf()
        at_edge = expected.isfinite() & (expected.abs() + allowance.width >= torch.finfo(dtype).max)
        ratio.masked_fill_(unlike & at_edge & ~(actual * expected < 0), 0)
        lost = unlike & ~actual.isfinite() if overflows else torch.zeros_like(unlike)
        if allowance.overflows is not None:
            lost |= unlike & allowance.overflows
        undecided = lost if undecided is None else undecided | lost
    # A code does not show that it was made of an infinity, so only an exact run can judge it.
    if overflows and logic_has_passed and dtype not in WIDER:
        undecided = ratio > 1
    if allowance.any_finite:
        finite = error.isfinite()
        undecided = finite if undecided is None else undecided | finite
    excused, allowed = 0, allowance.width
    if undecided is not None:
        excused = int((undecided & (ratio > 1)).sum())
        ratio.masked_fill_(undecided, 0)
        allowed = allowed.masked_fill(undecided, torch.inf)
    return Comparison(name, dtype, actual, expected, allowed, ratio, excused)
