"""The records of the dry run: what to run, and the figures that come of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from kernelgauge.model.errors import Unsupported
from kernelgauge.model.gpus import DEFAULT_GPU
from kernelgauge.model.limits import LimitKind, SizeLimit
from kernelgauge.model.op import Op, dtype_name, format_params, without_addresses
from kernelgauge.model.options import holds

T = TypeVar("T")


@dataclass(frozen=True)
class Guess:
    """What a wrapper is told when it asks for a value that a dry run does not have."""

    number: int
    all_is_well: bool  # then `.all()` is true and any other test false, as a sanity check hopes


_GUESSES = (Guess(1, True), Guess(1, False), Guess(0, True))


class NeedsValues(Unsupported):
    """The dry run failed after the wrapper had asked for a value."""


@dataclass(frozen=True)
class DryRunPlan:
    op: Op
    params: Mapping[str, Any]
    dtype: torch.dtype
    gpu: str = DEFAULT_GPU
    pick: int = 0  # the index of the config that each autotuner takes
    guess: Guess | None = None  # with none, asking for a value ends the dry run

    def at(self, param: str, value: int) -> "DryRunPlan | None":
        """This plan with one param changed, or None if the declaration rules that out."""
        params = {**self.params, param: value}
        return replace(self, params=params) if holds(self.op.where, params) else None

    def limit(self, size: str, kind: LimitKind, holds_up_to: int | None, **rest: Any) -> SizeLimit:
        """The limit of a size that was grown from this plan's params."""
        others = {name: value for name, value in self.params.items() if name != size}
        text, dtype = without_addresses(format_params(others)), dtype_name(self.dtype)
        return SizeLimit(size, self.params[size], text, dtype, self.gpu, kind, holds_up_to, **rest)

    def guessing(self, attempt: Callable[["DryRunPlan"], T]) -> T:
        """Try made-up values until the wrapper accepts some."""
        for guess in _GUESSES[:-1]:
            try:
                return attempt(replace(self, guess=guess))
            except NeedsValues:
                continue
        return attempt(replace(self, guess=_GUESSES[-1]))


@dataclass(frozen=True, kw_only=True)
class Figure:
    """A cost that is the same in every run of the same code. The run file's `Cost` has more."""

    phase: str
    metric: str
    value: float
    kernel: str = ""
    target: str = ""
    worse: str = "higher"
    estimate: bool = False
    slack: float = 0.0
    error: float = 0.0
    harmless: float = 0.0
    tiling: str = ""
    least: float | None = None
    parts: Mapping[str, float] = field(default_factory=dict)
    detail: str = ""
    config_count: int = 0
    configs: Mapping[str, float] = field(default_factory=dict)
