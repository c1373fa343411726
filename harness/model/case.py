"""A case as a recipe, and as the tensors made from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from kernelgauge.model.guarantees import Guarantee

if TYPE_CHECKING:
    import torch

BUNDLE_SUFFIX = ".kgb"  # of the file that stores a sample


@dataclass(frozen=True)
class TensorSpec:
    """How one tensor is filled and laid out."""

    values: str = "normal"
    layout: str = "contiguous"

    def __str__(self) -> str:
        return ", ".join(word for word in (self.values, self.layout) if word not in _PLAIN_WORDS)


PLAIN = TensorSpec()
_PLAIN_WORDS = (PLAIN.values, PLAIN.layout)


@dataclass(frozen=True)
class Case:
    params: Mapping[str, Any]
    dtype: torch.dtype
    seed: int = 0
    specs: tuple[TensorSpec, ...] = (PLAIN,)  # for the builder's tensors in the order made; cycled
    upstream: tuple[TensorSpec, ...] = (PLAIN,)  # likewise for the upstream gradients
    frozen: int = 0  # bit i set: the i-th input that requires grad does not
    unused: int = 0  # bit i set: no gradient arrives at the i-th differentiable result
    config: int = 0  # each autotuner runs its config of this index, modulo their number
    first_call: bool = False  # autotuners first time their configs, as when they are cold
    second_call: bool = False  # the kernel has already run on other values at the same addresses
    resync: bool = False  # each step starts from the reference's state, not the kernel's own
    guarantee: Guarantee | None = None  # the one that this case puts to the test
    # The call before, which has filled the autotuners' caches. It has only the params that differ.
    tuned_by: Case | None = None

    @property
    def earlier_case(self) -> Case | None:
        """`tuned_by`, with all its params."""
        if self.tuned_by is None:
            return None
        params = {**self.params, **self.tuned_by.params}
        return replace(self.tuned_by, params=params, dtype=self.dtype)


@dataclass
class Sample:
    """Everything that a run of a case reads. A bundle stores this."""

    case: Case
    steps: list[dict[str, Any]]  # the inputs of each step; never handed to a kernel itself
    earlier: dict[str, Any] | None = None  # the inputs of the call before, if the case has one
    # By step and result name. Filled by the first run, since only the results give their shapes.
    upstream: dict[tuple[int, str], torch.Tensor] = field(default_factory=dict)
    specs: Mapping[str, TensorSpec] = field(default_factory=dict)  # by input path, where known
