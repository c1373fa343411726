"""The runs that the judge may ask for, and what each gives back. A trial makes them."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelgauge.engines.core.records import Touched
from kernelgauge.engines.core.sites import RoundingSite
from kernelgauge.judge.oracle.mode import Oracle
from kernelgauge.judge.oracle.rounding import KernelOracle
from kernelgauge.judge.outputs import Outputs
from kernelgauge.model.case import Case, Sample


@dataclass(frozen=True)
class Expectation:
    """What the reference gave for one sample. Each list has one entry for each step."""

    sample: Sample  # to give the kernel. In a `resync` case it holds the reference's state
    reference: list[Outputs]  # in its own precision
    in_float64: list[Outputs]
    oracle: Oracle  # the mode that `in_float64` was computed under
    # Run the reference again under another oracle. This raises DeclarationError if it fails.
    rerun: Callable[[Oracle], list[Outputs]]
    # Make the noisy run of that index. It is empty if the noise made the reference raise.
    noisy_run: Callable[[Oracle, int], list[Outputs]]
    # Whether noisy runs have tripped so many device asserts that no more of them are made.
    has_given_up_noise: Callable[[], bool]


class NoExactRun(Exception):
    """The kernel cannot run in float64. The text says why, as a clause."""


@dataclass(frozen=True)
class LaunchStores:
    """The memory that one launch of an exact run wrote."""

    kernel: str
    grid: tuple[int, ...]
    stores: Sequence[Touched]
    unit: str = "program"  # what its language calls one point of the grid


@dataclass(frozen=True)
class ExactRun:
    """One run of the kernel in float64."""

    steps: list[Outputs]
    oracle: KernelOracle  # the mode that its torch operators ran under
    has_launches: bool
    launch_sites: set[RoundingSite]  # where the launched kernels round
    took_address: bool  # Its host code asked for the address of some tensor.
    addressed: Container[torch.UntypedStorage]  # the storages of those tensors
    stores: list[LaunchStores]  # empty unless the oracle `locates`

    @property
    def sites(self) -> set[RoundingSite]:
        """Where the kernel rounds. Only a run with no rounder has those of torch's operators."""
        return self.launch_sites | self.oracle.casts.sites | self.oracle.sites


BeforeForward = Callable[[dict[str, Any]], None]
"""Is shown the inputs of each step, just before the kernel is."""


@dataclass(frozen=True)
class JudgeRuns:
    """The ways to run one op's code on one platform."""

    build: Callable[[Case], Sample]
    reference: Callable[[Sample], Expectation]
    # The kernel's steps as it is, or None if it raised.
    kernel: Callable[[Sample], list[Outputs] | None]
    # The kernel's steps twice: with the card's sums in its matrix products, and with sums as good
    # as their type allows. The list is empty if it raised.
    kernel_with_both_sums: Callable[[Sample], list[list[Outputs]]]
    # The kernel in float64, under that oracle. A GPU has no such run.
    exact: Callable[[Sample, KernelOracle, BeforeForward], ExactRun] | None
    gpu: str  # the card whose sums those are
    compiles_to_triton: bool  # What torch.compile generates here has an exact run too.
